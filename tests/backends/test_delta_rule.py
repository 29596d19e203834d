"""Gated DeltaNet, and the replay that takes the place of rolling its state back."""

import numpy as np
import pytest
from support.passes import Rows, relative_error, same_bits

from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Norm, Recurrence
from localspec.program.round_state import Settled

POSITIONS = 80
SPOILT = POSITIONS - 1  # the row that stands for a rejected draft


def delta_rule(device, key_heads=2, heads=4, size=32, taps=4):
    rng, layout, channels = np.random.default_rng(2), CacheLayout(1), (2 * key_heads + heads) * size

    def noise(*shape):
        return rng.standard_normal(shape, np.float32)

    state = layout.add_state("state", heads, size * size)
    records = layout.add_ring("records", taps + 31, channels + 2 * heads, tail=taps - 1)
    rates, norm = -np.exp(noise(heads) - 2), Norm(1 + 0.2 * noise(size), 1e-6)
    layer = Recurrence(key_heads, heads, size, noise(taps, channels), rates, noise(heads), norm, state, records)
    x = noise(POSITIONS, channels + heads * size + 2 * heads)
    x[5, -1], x[SPOILT] = 100, np.nan  # softplus must not overflow
    return Rows(device, x, lambda p, x: p.delta_rule(x, layer))


@pytest.mark.parametrize("shape", [{}, {"key_heads": 1, "heads": 3, "size": 128}, {"heads": 2, "size": 96, "taps": 2}])
def test_matches_the_reference(new_device, shape):
    ours, expected = (delta_rule(device, **shape).in_passes_of([1, 2, 50, 7]) for device in (new_device(), "torch"))
    assert relative_error(ours[:SPOILT], expected[:SPOILT]) < 1e-5


def with_rejections(rows, passes_a_round):
    """Each round has a few real rows and then spoilt ones, in one pass or several. Now and then it settles."""
    rng, settled, real = np.random.default_rng(0), Settled(), 0
    while real < 60:
        count = int(rng.integers(passes_a_round, 17))
        kept = int(rng.integers(1, count + 1))
        rows.device.write(rows.tokens, np.where(np.arange(count) < kept, real + np.arange(count), SPOILT), real)
        for part in np.array_split(real + np.arange(count), passes_a_round):
            out = rows.run(settled.span(int(part[0]), len(part), real))
        real += kept
        if rng.random() < 0.3:
            rows.run(settled.span(real, 0, real))
    return out[:60]


@pytest.mark.parametrize("passes_a_round", [1, 3])
def test_replay_gives_the_bits_of_one_row_at_a_time(new_device, passes_a_round):
    assert same_bits(
        with_rejections(delta_rule(new_device()), passes_a_round), delta_rule(new_device(1)).in_passes_of(1)[:60]
    )


def test_the_reference_replays_too():
    assert relative_error(with_rejections(delta_rule("torch"), 2), delta_rule("torch").in_passes_of()[:60]) < 1e-5
