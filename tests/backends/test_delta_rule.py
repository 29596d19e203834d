"""Gated DeltaNet, and the replay that takes the place of rolling its state back."""

import numpy as np
import pytest
from support.passes import loaded, relative_error, same_bits

from localspec.backends.gpu.checks.cases import ops
from localspec.cache.sequence import Cursor

SPOILT = ops.DELTA_POSITIONS - 1  # the row that stands for a rejected draft


def delta_rule(device, **shape):
    return loaded(device, ops.delta_rule(**shape, spoil=[SPOILT]))


@pytest.mark.parametrize("shape", [{}, {"key_heads": 1, "heads": 3, "size": 128}, {"heads": 2, "size": 96, "taps": 2}])
def test_matches_the_reference(new_device, shape):
    ours, expected = (delta_rule(device, **shape).in_passes_of([1, 2, 50, 7]) for device in (new_device(), "torch"))
    assert relative_error(ours[:SPOILT], expected[:SPOILT]) < 1e-5


def with_rejections(rows, passes_a_round):
    """Each round has a few real rows and then spoilt ones, in one pass or several. Now and then it flushes."""
    rng, cursor, real = np.random.default_rng(0), Cursor(), 0
    while real < 60:
        count = int(rng.integers(passes_a_round, 17))
        kept = int(rng.integers(1, count + 1))
        rows.device.write(rows.tokens, np.where(np.arange(count) < kept, real + np.arange(count), SPOILT), real)
        for part in np.array_split(real + np.arange(count), passes_a_round):
            out = rows.run(cursor.advance(int(part[-1]) + 1, real))
        cursor.roll_back(real := real + kept)
        if rng.random() < 0.3:
            rows.run(cursor.advance(real, real))
    return out[:60]


@pytest.mark.parametrize("passes_a_round", [1, 3])
def test_replay_gives_the_bits_of_one_row_at_a_time(new_device, passes_a_round):
    assert same_bits(
        with_rejections(delta_rule(new_device()), passes_a_round), delta_rule(new_device(1)).in_passes_of(1)[:60]
    )


def test_the_reference_replays_too():
    assert relative_error(with_rejections(delta_rule("torch"), 2), delta_rule("torch").in_passes_of()[:60]) < 1e-5
