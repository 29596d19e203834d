"""What the policy takes a pass to cost before it has timed one: an earlier run's times, and the bytes that move."""

from localspec.backends.placement import BUS_BYTES_A_SECOND, CARD_BYTES_A_SECOND, Placement
from localspec.engine.events import ModelInfo
from localspec.engine.loading.planning import ModelPlan
from localspec.engine.requests import EngineOptions
from localspec.speculation.pass_costs import Load
from localspec.speculation.saved_costs import SavedCosts

_SCORE_SHARE = 0.15  # a prior: what a row's attention costs, as a share of reading its keys and values


def saved_costs(options: EngineOptions, info: ModelInfo) -> SavedCosts:
    setup = {"model": str(info.path.absolute()), "bytes": info.file_bytes, "device": info.device}
    return SavedCosts(setup | {"cache": [options.cache_type_k, options.cache_type_v]})


def load_shares(plan: ModelPlan, info: ModelInfo) -> Load:
    """The bytes that a unit of each kind of load moves, over those of the weights."""
    state, position = 2 * plan.programs.layout.checkpoint_bytes, info.cache_bytes_per_token
    moved = state, position, _SCORE_SHARE * position, _miss_bytes(plan.placement)
    return Load(*(each / info.pass_bytes for each in moved))


def _miss_bytes(placement: Placement) -> float:
    """Of the card's own memory, that could be read in the time that an expert takes to cross the bus."""
    sizes = [size for usage in placement.usages for _, size in usage.experts.layers]
    return sum(sizes) / max(len(sizes), 1) * CARD_BYTES_A_SECOND / BUS_BYTES_A_SECOND
