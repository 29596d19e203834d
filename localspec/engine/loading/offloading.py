"""Decides whether a model's experts go to the host's memory, and how many of them each card caches."""

from collections.abc import Mapping
from dataclasses import replace

from localspec.backends.capacity import Capacities, ExpertBudget
from localspec.backends.placement import SplitOptions
from localspec.engine.loading.memory import RESERVED_BYTES, FileEstimate, gigabytes
from localspec.engine.loading.planning import ModelPlan, plan_model
from localspec.engine.loading.sources import ModelFiles
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufFile


def plan_with_experts(
    options: EngineOptions,
    files: ModelFiles,
    capacities: Capacities,
    split_options: SplitOptions,
    absent_drafters: Mapping[str, FileEstimate] | None = None,
) -> ModelPlan:
    """As `plan_model`. Unless the options say otherwise, experts leave the cards only if the model cannot fit there."""

    def planned(capacities: Capacities) -> ModelPlan:
        return plan_model(options, files, capacities, split_options, absent_drafters)

    budget, stored_bytes = _budget(options, files.target.file), expert_bytes(files.target.file)
    cards = [replace(each.offloading, expert_budget=budget) for each in capacities.ranks if each.offloading]
    if not (cards and stored_bytes):
        reason = "the model has no experts" if cards else "no GPU is in use"
        return _warned(planned(capacities), f"The VRAM for experts is not limited, since {reason}.", bool(budget))
    might_fit = not budget and stored_bytes < sum(each.free_bytes for each in cards)
    if (resident := planned(capacities) if might_fit else None) and resident.memory.fits:
        return resident
    offloaded = _with_slots(planned(replace(capacities, ranks=cards)))
    if budget and offloaded.placement.resident_experts and min(offloaded.placement.resident_experts) == 1:
        return planned(capacities)
    if resident and not offloaded.memory.fits and resident.memory.longest_fitting():
        needed = f"{gigabytes(offloaded.memory.host.total_bytes)} of the host's memory"
        return _warned(resident, f"Its experts could leave the card if {needed} were free.", offloaded.memory.swaps)
    unused = min(place.spare_bytes for place in offloaded.memory.places if place.offloaded_bytes)
    advice = (
        f"Without -cmoe or --n-cpu-moe, up to {gigabytes(unused)} more of a card would hold experts, which is faster."
    )
    return _warned(offloaded, advice, bool(options.n_cpu_moe) and unused > RESERVED_BYTES)


def _budget(options: EngineOptions, file: GgufFile) -> ExpertBudget | None:
    """As in llama.cpp, a cache adds to the layers that --n-cpu-moe leaves on the card."""
    mebibytes, on_host = options.expert_vram, options.n_cpu_moe
    if (mebibytes or 0) < 0:
        raise LocalspecError(f"--expert-vram takes a number of MiB from 0 up, not {mebibytes}.")
    if (on_host or 0) < 0:
        raise LocalspecError(f"--n-cpu-moe takes a number of layers from 0 up, not {on_host}.")
    if not on_host:
        return None if mebibytes is None else ExpertBudget(mebibytes << 20)
    layers = file.metadata.integer(f"{file.metadata.string('general.architecture')}.block_count")
    return ExpertBudget((mebibytes or 0) << 20, max(0, 1 - on_host / max(layers, 1)))


def expert_bytes(file: GgufFile) -> int:
    return sum(tensor.data.size for name, tensor in file.tensors.items() if name.endswith("_exps.weight"))


def _with_slots(plan: ModelPlan) -> ModelPlan:
    """Gives each card's budget, or else all that the card has left, to whole slots."""
    placement, places, shares = plan.placement, list(plan.memory.places), []
    for rank, (capacity, usage) in enumerate(zip(placement.capacities.ranks, placement.usages, strict=True)):
        place = places[rank]
        shares.append(usage.experts.share_within(place.expert_bytes if capacity.expert_budget else place.spare_bytes))
        places[rank] = replace(place, expert_bytes=usage.experts.cache_bytes(shares[-1]))
    memory = replace(plan.memory, places=places)
    return replace(plan, placement=replace(placement, resident_experts=shares), memory=memory)


def _warned(plan: ModelPlan, warning: str, condition: bool) -> ModelPlan:
    return replace(plan, files=replace(plan.files, warnings=(*plan.files.warnings, *[warning] * condition)))
