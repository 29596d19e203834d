"""A prompt's KV cache, state and logits have the same bits however its prefill is cut into passes."""

import numpy as np
import pytest
from support.passes import ModelRunner, loaded, same_bits
from support.replies import open_engine, reply

from localspec.backends.gpu.checks.cases import ops
from localspec.backends.gpu.lowering import lower
from localspec.backends.gpu.variants import Variants
from localspec.program.batch import Span
from localspec.program.recorder import PassKind

# Past a page, and so far that a split of attention takes a second chunk.
TOKENS = np.random.default_rng(0).integers(3, 200, 300).tolist()
each_precision = pytest.mark.parametrize("int8", [False, True], ids=["f16", "int8"])


def random_cuts(seed):
    """Some for each list of launches, in any order."""
    rng = np.random.default_rng(seed)
    ranges = ((1, 2), (2, 5), (5, 9), (9, 17), (17, 65), (129, 150))
    return rng.permutation([rng.integers(low, high) for low, high in ranges]).tolist()


@each_precision
@pytest.mark.parametrize(("seed", "family"), list(enumerate(["llama", "qwen35", "qwen35moe"])))
def test_cuts_change_no_bit_of_the_logits_the_kv_cache_or_the_state(new_gpu, small_model, seed, family, int8):
    def prefilled(sizes):
        runner = ModelRunner(small_model(family, "Q4_0"), new_gpu(int8_prefill=int8))
        logits, layout = runner.logits(TOKENS, sizes, PassKind.PREFILL), runner.layout
        kept = [runner.device.read(buffer) for buffer in (*layout.paged, *layout.states)]
        for ring, rows in layout.tails:
            kept.append(runner.device.read(ring.buffer).take(range(len(TOKENS) - rows, len(TOKENS)), 0, mode="wrap"))
        return [logits, *kept]

    whole, cut = prefilled(None), prefilled(random_cuts(seed + 3 * int8))
    assert all(each.any() for each in whole) and all(map(same_bits, whole, cut))


@pytest.mark.parametrize("shape", [{"size": 256, "gated": True}, {"cache": ("q8_0", "q5_1")}], ids=str)
def test_cuts_change_no_bit_of_attention(new_gpu, shape):
    whole, cut = (
        loaded(new_gpu(), ops.attention(2, 1, **shape)).in_passes_of(sizes, PassKind.PREFILL)
        for sizes in (None, random_cuts(0))
    )
    assert same_bits(whole, cut)


@pytest.mark.parametrize("size", [32, pytest.param(128, marks=pytest.mark.full)])
def test_halving_changes_no_bit_of_delta_net(new_gpu, size):
    """The second long pass replays and leaves positions pending, and the short one after it reads what it stored."""
    passes = [Span(0, 129, 0, 3), Span(129, 141, 3, 16), Span(270, 2, 16)]
    whole, halved = (
        loaded(new_gpu(halve_delta_rule=each), ops.delta_rule(16, 48, size, positions=272)).afresh(passes)
        for each in (False, True)
    )
    assert same_bits(whole, halved)


@pytest.mark.parametrize(
    ("heads", "rows", "groups"),
    [
        (48, 512, [32, 32, 32]),
        (33, 512, [32, 32, 2]),
        (48, 128, [48]),
        (16, 512, [16]),
        (32, 512, [32]),
        (64, 512, [64]),
    ],
)
def test_delta_net_is_halved_only_where_that_evens_the_load(heads, rows, groups):
    _, prefill, _ = ops.delta_rule(1, heads, positions=512).programs
    assert [call.grid[0] for call in lower(prefill, rows, Variants()) if call.kernel == "delta_rule"] == groups


@each_precision
@pytest.mark.parametrize(("family", "draft"), [("llama", "none"), ("qwen35", "mtp")])
def test_a_neighbour_that_shares_a_prefix_changes_no_bit_of_a_reply(new_gpu, small_model, family, draft, int8):
    engine = open_engine(small_model(family, "Q4_0"), draft, on=new_gpu(int8_prefill=int8))
    cold = reply(engine, TOKENS[:90], max_tokens=4)
    engine.reset_cache()
    # A hybrid takes a checkpoint where the second diverges from the first, and resumes there for the third.
    for ending in (201, 202):
        reply(engine, [*TOKENS[:80], ending, ending], max_tokens=1)
    warm = reply(engine, TOKENS[:90], max_tokens=4, cache_prompt=True)
    assert (cold.timings.cache_n, warm.timings.cache_n) == (0, 80)
    assert (warm.ids, warm.logprobs) == (cold.ids, cold.logprobs)
