"""Attention over the paged cache, at every instruction set."""

import numpy as np
import pytest
from support.passes import Rows, relative_error, same_bits

from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Norm, Rope
from localspec.program.round_state import Span

POSITIONS = 275  # past the end of the first page, and of several chunks


def attention(device, heads=4, cache_heads=2, size=32, pairs=16, neighbours=False, cache=("f16", "f16"), spoil=()):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((POSITIONS, (heads + 2 * cache_heads) * size))
    x[list(spoil)] = np.nan
    q_norm, k_norm = (Norm((1.5 + 0.2 * rng.standard_normal(size)).astype(np.float32), 1e-6) for _ in range(2))
    layout = CacheLayout(POSITIONS, *cache)
    layer = layout.add_layer(cache_heads, size)

    def function(p, x):
        rope = Rope(p.rope_angles(np.geomspace(1, 1e-4, pairs, dtype=np.float32), 1.1), neighbours)
        p.remember(x, layer, rope, norm=k_norm)
        return p.attend(x, heads, layer, rope, norm=q_norm)

    return Rows(device, x, function, layout)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 2, "cache_heads": 2, "size": 16, "pairs": 8, "neighbours": True, "cache": ("f32", "f32")},
        {"heads": 3, "cache_heads": 1, "size": 80, "pairs": 40, "cache": ("f16", "f32")},
        {"heads": 2, "cache_heads": 1, "size": 256, "pairs": 32, "cache": ("f32", "f16")},
    ],
)
def test_matches_the_reference(new_cpu, shape):
    ours, expected = (attention(device, **shape).in_passes_of([100, 1, 7]) for device in (new_cpu(), "torch"))
    assert relative_error(ours, expected) < 1e-4


def test_same_bits_at_any_row_count_and_thread_count(new_cpu):
    alone = attention(new_cpu(1)).in_passes_of(1)
    assert same_bits(attention(new_cpu(5)).in_passes_of(list(range(1, 17))), alone)


def test_a_block_across_a_page_ignores_rejected_slots_full_of_nan(new_cpu):
    """Positions 259 to 265 stand for rejected drafts: first within the block, then left behind in the cache."""
    alone = attention(new_cpu()).in_passes_of(1)
    rows = attention(new_cpu(), spoil=range(259, 266))
    rows.run(Span(0, 250))
    in_block = rows.run(Span(250, 16))
    assert np.isnan(in_block[259:266]).all()
    assert same_bits(in_block[:259], alone[:259])
    assert same_bits(rows.run(Span(253, 6))[:259], alone[:259])
