"""The small ops on rows and on residual streams."""

import pytest
from support.passes import loaded, relative_error, same_bits

from localspec.backends.gpu.checks.cases.ops import norms_and_functions, residual_streams, row_ops


@pytest.mark.parametrize("name", ["load_hidden", "concat", "convolve"])
def test_matches_the_reference(new_device, name):
    ours, expected = (loaded(device, row_ops(name)).in_passes_of([8, 1, 5]) for device in (new_device(), "torch"))
    assert relative_error(ours, expected) < 1e-6


@pytest.mark.parametrize("size", [576, 50])
@pytest.mark.parametrize("case", [norms_and_functions, residual_streams])
def test_ops_on_streams_match_the_reference_however_the_rows_are_cut(new_device, case, size):
    ours, expected = (loaded(device, case(size)).in_passes_of([1, 50, 7]) for device in (new_device(), "torch"))
    assert relative_error(ours, expected) < 1e-5
    assert same_bits(loaded(new_device(), case(size)).in_passes_of([3, 16, 1]), ours)
