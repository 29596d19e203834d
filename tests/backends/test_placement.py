"""plan(), for cards that are only numbers."""

from dataclasses import replace

import pytest
from support.tiny_models import make_gguf

from localspec.backends.capacity import LinkSpeed
from localspec.backends.gpu.capacity import empty_r9700s
from localspec.backends.placement import SplitOptions, plan
from localspec.engine.loading.planning import record_model
from localspec.engine.loading.sources import open_files
from localspec.engine.requests import EngineOptions
from localspec.program.parallel.sharding import IndivisibleError


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A target of four KV heads, which is its own draft model."""
    shapes = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
    path = str(make_gguf(tmp_path_factory.mktemp("placed"), "llama", "Q8_0", **shapes))
    options = EngineOptions(path, draft=path)
    return record_model(options, open_files(options), 2048, 32)


def cards(*free_bytes, **fields):
    empty = empty_r9700s(len(free_bytes))
    ranks = [replace(card, free_bytes=free) for card, free in zip(empty.ranks, free_bytes, strict=True)]
    return replace(empty, ranks=ranks, **fields)


def cache_bytes(recorded, usage):
    return sum(usage.buffers.get(buffer, 0) for buffer in recorded.layout.paged)


@pytest.mark.parametrize("split", [None, "layer"])
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_the_ranks_hold_the_kv_cache_once_between_them(recorded, world, split):
    placement = plan(recorded.all, empty_r9700s(world), SplitOptions(split))
    assert placement.split == (split or "tensor" if world > 1 else None) and placement.programs == recorded.all
    assert [capacity.memory for capacity, _ in placement.memories()] == [f"R9700 {n + 1}" for n in range(world)]
    whole = sum(buffer.size_bytes for buffer in recorded.layout.paged)
    assert sum(cache_bytes(recorded, usage) for usage in placement.usages) == whole
    assert placement.capacities.transport == ("safe" if placement.split == "layer" else "fast")


def test_unlike_cards_and_too_few_heads_take_a_layer_split(recorded):
    unlike = plan(recorded.all, cards(1 << 30, 3 << 30), SplitOptions())
    weights = [sum(usage.weights.values()) + cache_bytes(recorded, usage) for usage in unlike.usages]
    assert unlike.split == "layer" and weights[0] / sum(weights) == pytest.approx(0.25, abs=0.04)
    four = empty_r9700s(4)
    five = replace(four, ranks=[*four.ranks, four.ranks[0]])
    assert "layer split (too few KV heads" in plan(recorded.all, five, SplitOptions()).describe(five)
    with pytest.raises(IndivisibleError, match="KV heads"):
        plan(recorded.all, five, SplitOptions("tensor"))


def test_a_second_card_is_taken_only_if_it_is_faster_or_needed(recorded):
    def split(free, *seconds):
        capacities = cards(free, free, link_speed=LinkSpeed(*seconds))
        return plan(recorded.all, capacities, SplitOptions(one_will_do=True)).split

    needed = plan(recorded.all, empty_r9700s(1), SplitOptions()).usages[0].total_bytes
    assert (split(needed, 1e-3), split(needed - 1, 1e-3), split(needed, 0)) == (None, "tensor", "tensor")
    assert (split(needed, 0, 1e-9), split(needed, 0, 1e-13)) == (None, "tensor")  # a narrow bus slows only prefill


def test_a_draft_device_that_shares_a_card_is_counted_with_it(recorded):
    two, drafting = empty_r9700s(2), recorded.drafters[0].programs
    placement = plan(recorded.all, replace(two, draft=two.ranks[1]), SplitOptions(), drafting)
    assert placement.draft.programs == drafting and set(placement.programs).isdisjoint(drafting)
    first, second = (usage.total_bytes for usage in placement.usages)
    totals = [usage.total_bytes for _, usage in placement.memories()]
    assert totals == [first, second + placement.draft.usages[0].total_bytes]
    assert placement.describe(placement.capacities) == "two R9700s, tensor split, drafting on R9700"
