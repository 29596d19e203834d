"""What the families of ops share. Each registers its ops with `calls_for`."""

from collections.abc import Iterator
from functools import singledispatch

from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.variants import Variants
from localspec.program import ops

ROW_THREADS = 256


@singledispatch
def calls_for(op: ops.Op, rows: int, variants: Variants) -> Iterator[Call]:
    raise TypeError(f"{type(op).__name__} has no GPU kernel")
