"""The rows of a matrix on their way to being packed, for any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from localspec.backends.cpu.library import Library
from localspec.gguf.dequantize import grid_ranks
from localspec.program.draft_head import DraftHead
from localspec.program.operands import WeightRows


@contextmanager
def stored_rows(library: Library, pool: Any, source: WeightRows, expert: int, first: int, count: int) -> Iterator[Any]:
    """A pointer to them, as a file stores them."""
    in_file = replace(source, tensor=source.tensor.original) if isinstance(source.tensor, DraftHead) else source
    rows, kind = library.pointer(in_file.stored(expert, first, count)), in_file.tensor.type
    if in_file is not source:
        draft_head = library.pointer(np.empty(count * source.row_bytes, np.uint8))
        library.calls.ls_quantize_draft_head(
            pool, kind, source.inputs, rows, library.pointer(grid_ranks(kind)), count, draft_head
        )
        rows = draft_head
    yield rows
