"""The small ops of the attached drafters."""

import pytest
from support.passes import loaded, relative_error

from localspec.backends.gpu.checks.cases.ops import row_ops


@pytest.mark.parametrize("name", ["load_hidden", "concat", "convolve"])
def test_matches_the_reference(new_device, name):
    ours, expected = (loaded(device, row_ops(name)).in_passes_of([8, 1, 5]) for device in (new_device(), "torch"))
    assert relative_error(ours, expected) < 1e-6
