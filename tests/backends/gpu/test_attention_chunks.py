"""Attention where a workgroup takes several chunks of the cache, as it does at any real length of context."""

import pytest
from support.passes import SIXTEEN_BIT_LIMIT, loaded, relative_error

from localspec.backends.gpu.checks.cases import ops
from localspec.program.recorder import PassKind


@pytest.mark.parametrize(
    "shape",
    [
        {"size": 256, "cache": ("f16", "q8_0")},
        {"size": 128, "cache": ("q5_1", "q4_0")},
        {"size": 80, "window": 130},
    ],
    ids=str,
)
def test_prefetched_chunks_give_the_references_results(new_gpu, shape):
    """Two splits share nine chunks in decoding. With the usual number, each would have one and prefetch none."""
    ours, expected = (
        loaded(device, ops.attention(2, 1, **shape)).in_passes_of([200, 1, 7], PassKind.DECODE)
        for device in (new_gpu(attention_groups=2), "cpu")
    )
    assert relative_error(ours, expected) < SIXTEEN_BIT_LIMIT**0.5
