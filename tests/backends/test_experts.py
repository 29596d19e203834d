from dataclasses import replace

import numpy as np
import pytest
from support.passes import SIXTEEN_BIT_LIMIT, Rows, relative_error, same_bits
from support.random_weights import Type, random_weight

from localspec.program.operands import Matrix, Norm
from localspec.program.round_state import Span

EXPERTS, WIDTH, HIDDEN = 7, 256, 96


def experts(device, kinds=(Type.Q4_K, Type.MXFP4), shared=True, rows=40, spoil=None):
    rng = np.random.default_rng(3)

    def matrix(kind, outputs, inputs):
        weight = replace(random_weight(kind, EXPERTS * outputs, inputs, rng), shape=(EXPERTS, outputs, inputs))
        return Matrix(weight, scales=rng.uniform(0.5, 2, EXPERTS).astype(np.float32))

    fused, down = matrix(kinds[0], 2 * HIDDEN, WIDTH), matrix(kinds[1], WIDTH, HIDDEN)
    gate, up = (replace(fused, rows=range(first, first + HIDDEN)) for first in (0, HIDDEN))
    router = Matrix(random_weight(Type.F16, EXPERTS + shared, WIDTH, rng))
    norm, x = Norm(rng.uniform(0.5, 2, WIDTH).astype(np.float32), 1e-6), rng.standard_normal((rows, WIDTH))
    if spoil is not None:
        x[spoil] = np.nan

    def function(p, x):
        return p.experts(x, p.project(x, router), 3, gate, up, down, norm=norm, shared=x if shared else None)

    return Rows(device, x, function)


@pytest.mark.parametrize(
    ("kind", "limit"), [({}, 5e-4), ({"kinds": (Type.F32, Type.BF16), "shared": False, "rows": 170}, 1e-5)]
)
def test_matches_the_reference(new_device, kind, limit):
    limit = SIXTEEN_BIT_LIMIT if new_device.gpu else limit
    assert relative_error(*(experts(device, **kind).in_passes_of() for device in (new_device(), "torch"))) ** 2 < limit


def test_same_bits_at_1_to_16_rows_and_beside_a_row_that_is_not_a_number(new_device):
    alone = experts(new_device(1)).in_passes_of(1)
    assert same_bits(experts(new_device(3)).in_passes_of([16, 2, 7, 15]), alone)
    spoilt = experts(new_device(), spoil=4).run(Span(0, 8))
    assert np.isnan(spoilt[4]).all() and same_bits(spoilt[:4], alone[:4]) and same_bits(spoilt[5:8], alone[5:8])
