"""The indexer, and attention to the blocks that it selects, in every native build."""

import numpy as np
import pytest
from support.passes import SIXTEEN_BIT_LIMIT, Rows, loaded, relative_error, same_bits

from localspec.backends.gpu.checks.cases import ops
from localspec.program.batch import Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import RMSNorm, Rope

SHAPES = [{"block_size": 4, "budget": 11}, {"block_size": 2, "budget": 60}, {"block_size": 32, "budget": 2}]


def sparse(device, **shape):
    return loaded(device, ops.sparse_attention(**shape))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matches_the_reference(new_device, shape):
    ours, expected = (sparse(device, **shape).in_passes_of([100, 1, 7]) for device in (new_device(), "torch"))
    assert relative_error(ours, expected) < (SIXTEEN_BIT_LIMIT**0.5 if new_device.gpu else 1e-4)


def test_same_bits_at_any_row_count(new_device):
    assert same_bits(sparse(new_device(5)).in_passes_of(list(range(1, 17))), sparse(new_device(1)).in_passes_of(1))


def test_a_block_that_rejected_drafts_completed_gets_its_key_again(new_device):
    """The rows at positions 201 to 215 are first other ones."""
    rows = sparse(new_device())
    expected = rows.in_passes_of(8)
    for start in range(0, 200, 10):
        rows.run(Span(start, 10))
    rows.device.write(rows.tokens, np.arange(15), 201)
    rows.run(Span(200, 16))
    rows.device.write(rows.tokens, np.arange(201, 216), 201)
    for start in range(201, 261, 10):
        found = rows.run(Span(start, 10))
    assert same_bits(found[:261], expected[:261])


def test_the_selection_among_thousands_of_blocks_is_exact(new_device):
    """Small whole numbers make every score exact, and many of them equal."""
    positions, size, budget = 2600, 16, 70
    x = np.random.default_rng(0).choice([-1.0, 1.0], (positions, 3 * size + 2))
    x[1::2, 2 * size :], x[:, -2:] = x[::2, 2 * size :], (1, 0)  # a block's keys are equal, and RoPE turns nothing
    layout = CacheLayout(positions)
    layer, index, norm = (
        layout.add_layer(1, 16),
        layout.add_index(2, size, 1, 2),
        RMSNorm(np.full(size, 2, np.float32), 3),
    )

    def function(p, x):
        p.write_kv(x, layer, Rope(p.rope_angles(np.ones(1, np.float32), 1.0), False))
        p.write_index(x, index, norm)
        return p.select_blocks(x, index, norm, budget).blocks

    rows = Rows(new_device(), x, function, layout)
    blocks = np.arange(positions // 2)
    names = (layout.pages - 1 - blocks // 128) * 128 + blocks % 128  # the pages are in reverse
    found = rows.in_passes_of([2300, 9, 291])
    for position in range(0, positions, 7):
        whole = (position + 1) // 2
        scores = (x[position, : 2 * size].reshape(2, size) @ x[: 2 * whole : 2, 2 * size : -2].T).clip(min=0).sum(0)
        expected = [*sorted(np.argsort(-scores, stable=True)[:budget]), *[whole] * (1 - position % 2)]
        assert found[position].tolist() == [*names[expected], *[0] * (budget + 1 - len(expected))], position
