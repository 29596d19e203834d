"""A tensor of a GGUF file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from localspec.gguf.mapped_file import MappedFile


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # numpy order: [out, in]
    data: NDArray[np.uint8] = field(repr=False)  # one dimension, read-only. It may be a view of the file: see read()
    file: MappedFile | None = field(default=None, repr=False)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """data[start:stop], safe from any later change to the file. A change that came before is an error."""
        view = self.data[start:stop]
        return self.file.read(view) if self.file else view

    def read_rows(self, rows: NDArray[np.integer]) -> NDArray[np.uint8]:
        """Of a matrix, each once, and nothing between them."""
        size = self.data.size // self.shape[0]
        if not self.file:
            return self.data.reshape(-1, size).take(rows, axis=0)
        distinct, places = np.unique(rows, return_inverse=True)
        runs = self.file.read_runs(self.data, (distinct.astype(np.int64) * size).tolist(), size)
        return runs[places]

    def keep_in_memory(self) -> None:
        """Replaces the view of the file with a copy, for a tensor that kernels read in place."""
        copy = self.read()
        copy.flags.writeable = False
        object.__setattr__(self, "data", copy)


@dataclass(frozen=True, eq=False)
class StackedTensor(GgufTensor):
    """Tensors of one shape and type, which lie apart in the file. Until they are read, `data` has only their size."""

    pieces: Sequence[GgufTensor] = field(default=(), repr=False)

    @classmethod
    def of(cls, name: str, pieces: Sequence[GgufTensor]) -> Self:
        first = pieces[0]
        size_only = np.broadcast_to(np.uint8(0), len(pieces) * first.data.size)
        return cls(name, first.type, (len(pieces), *first.shape), size_only, pieces=pieces)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        size, stop = self.pieces[0].data.size, self.data.size if stop is None else stop
        offsets = range(0, stop, size)
        spans = [each.read(max(start - at, 0), stop - at) for at, each in zip(offsets, self.pieces, strict=False)]
        return np.concatenate(spans)
