import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.passes import SIXTEEN_BIT_LIMIT, loaded, relative_error, same_bits

from localspec.backends.gpu.checks.cases import ops
from localspec.program.batch import Span
from localspec.program.operands import Activation


def experts(device, **kind):
    return loaded(device, ops.experts(**kind))


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        ({}, 5e-4),
        ({"kinds": (Type.F32, Type.F32), "activation": Activation(1.7, 0.05, 1.5, 1)}, 1e-5),
        ({"kinds": (Type.F32, Type.BF16), "shared": False, "rows": 170}, 1e-5),
    ],
)
def test_matches_the_reference(new_device, kind, limit):
    limit = SIXTEEN_BIT_LIMIT if new_device.gpu else limit
    assert relative_error(*(experts(device, **kind).in_passes_of() for device in (new_device(), "torch"))) ** 2 < limit


def test_same_bits_at_1_to_16_rows_and_beside_a_row_that_is_not_a_number(new_device):
    alone = experts(new_device(1)).in_passes_of(1)
    assert same_bits(experts(new_device(3)).in_passes_of([16, 2, 7, 15]), alone)
    spoilt = experts(new_device(), spoil=[4]).run(Span(0, 8))
    assert np.isnan(spoilt[4]).all() and same_bits(spoilt[:4], alone[:4]) and same_bits(spoilt[5:8], alone[5:8])
