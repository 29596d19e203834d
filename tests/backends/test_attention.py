"""Attention over the paged cache, in every native build."""

import numpy as np
import pytest
from support.passes import SIXTEEN_BIT_LIMIT, Rows, loaded, relative_error, same_bits

from localspec.backends.gpu.checks.cases import ops
from localspec.program.batch import Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Rope


def attention(device, **shape):
    return loaded(device, ops.attention(**shape))


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 2, "kv_heads": 2, "size": 16, "pairs": 8, "neighbours": True, "cache": ("f32", "f32")},
        {"heads": 3, "kv_heads": 1, "size": 80, "pairs": 40, "cache": ("f16", "f32")},
        {"heads": 2, "kv_heads": 1, "size": 256, "pairs": 32, "cache": ("f32", "f16"), "gated": True},
        {"window": 40, "causal": False},
        {"window": 70},
        {"window": 70, "sinks": np.array([-3, 0, 4, 90], np.float32), "gain": 0.4},
        {"temperature_scale": 0.2, "temperature_length": 30},
        {"heads": 10, "kv_heads": 1, "size": 512, "pairs": 256, "keys_as_values": True},
        {"heads": 2, "kv_heads": 2, "size": 512, "pairs": 64, "gated": True, "window": 70},
    ],
)
def test_matches_the_reference(new_device, shape):
    if new_device.gpu:  # which has no f32 cache
        shape = shape | {"cache": ("f16", "f16")}
    ours, expected = (attention(device, **shape).in_passes_of([100, 1, 7]) for device in (new_device(), "torch"))
    assert relative_error(ours, expected) < (SIXTEEN_BIT_LIMIT**0.5 if new_device.gpu else 1e-4)


QUANTIZED = [("q8_0", "q5_1"), ("q5_1", "q4_0"), ("q4_0", "q8_0")]


@pytest.mark.parametrize("cache", QUANTIZED)
@pytest.mark.parametrize("size", [128, 512])
def test_quantized_caches_match_the_reference(new_device, cache, size):
    """The reference encodes with the gguf package. Now and then a value lies on the border between two codes."""
    shape = {"heads": 2, "kv_heads": 1, "size": size, "cache": cache}
    ours, expected = (attention(device, **shape).in_passes_of([100, 1, 7]) for device in (new_device(), "torch"))
    assert relative_error(ours, expected) < (SIXTEEN_BIT_LIMIT**0.5 if new_device.gpu else 2e-3)


def test_the_rotation_evens_out_an_outlier(monkeypatch):
    def error(cache):
        layout, x = CacheLayout(64, cache, cache), np.random.default_rng(0).standard_normal((64, 3 * 64))
        x[:, [64 + 40, 128 + 9]] += 30
        layer = layout.add_layer(1, 64)

        def function(p, x):
            rope = Rope(p.rope_angles(np.ones(1, np.float32), 1.0), False)
            p.write_kv(x, layer, rope)
            return p.attend(x, 1, layer, rope)

        return Rows("cpu", x, function, layout).in_passes_of()

    exact, rotated = error("f32"), error("q4_0")
    monkeypatch.setattr("localspec.program.operands.is_quantized", lambda _: False)
    assert relative_error(rotated, exact) < 0.7 * relative_error(error("q4_0"), exact)


@pytest.mark.parametrize(
    "kind", [{}, {"window": 70}, {"cache": ("q5_1", "q4_0"), "gated": True}, {"size": 512, "heads": 2, "kv_heads": 1}]
)
def test_same_bits_at_any_row_count_and_thread_count(new_device, kind):
    alone = attention(new_device(1), **kind).in_passes_of(1)
    assert same_bits(attention(new_device(5), **kind).in_passes_of(list(range(1, 17))), alone)


@pytest.mark.parametrize("cache", [("f16", "f16"), ("q8_0", "q5_1")])
def test_a_block_across_a_page_ignores_rejected_slots_full_of_nan(new_device, cache):
    """Positions 259 to 265 stand for rejected drafts: first within the block, then left behind in the cache."""
    alone = attention(new_device(), cache=cache).in_passes_of(1)
    rows = attention(new_device(), cache=cache, spoil=range(259, 266))
    for start in range(0, 250, 10):  # as decoding, since prefill has another order of sums
        rows.run(Span(start, 10))
    in_block = rows.run(Span(250, 16))
    assert np.isnan(in_block[259:266]).all()
    assert same_bits(in_block[:259], alone[:259])
    assert same_bits(rows.run(Span(253, 6))[:259], alone[:259])
