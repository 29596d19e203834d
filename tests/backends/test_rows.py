"""The small ops of the attached drafters."""

import numpy as np
import pytest
from support.passes import Rows, relative_error

from localspec.program.operands import Norm, Ring

WIDTH = 96
RNG = np.random.default_rng(4)
X, BASE = RNG.standard_normal((21, WIDTH)), RNG.standard_normal((3, WIDTH), np.float32)
FIRST, SECOND = (Norm(RNG.uniform(0.5, 2, WIDTH).astype(np.float32), 1e-6) for _ in range(2))


def earlier_rows(p, x):
    ring = Ring.of("ring", 9, 2 * WIDTH)
    p.export(x, ring, norm=FIRST)
    p.export(x, ring, column=WIDTH)
    return p.recall(ring, lag=1)


@pytest.mark.parametrize(
    "function",
    [
        earlier_rows,
        lambda p, x: p.join(x, FIRST, p.convolve(x, BASE, x, 0, 32), SECOND),
        lambda p, x: p.convolve(x, BASE, x, 18, 16, norm=FIRST, add_to=x),
    ],
    ids=["export and recall", "join", "convolve"],
)
def test_matches_the_reference(new_device, function):
    assert (
        relative_error(*(Rows(device, X, function).in_passes_of([8, 1, 5]) for device in (new_device(), "torch")))
        < 1e-6
    )
