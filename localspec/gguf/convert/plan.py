"""The tensors of a GGUF file that is yet to be written, and where their values come from."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.gguf.convert.safetensors import FLOATS, StoredTensor, open_tensors
from localspec.gguf.convert.settings import unsupported

_CHUNK_VALUES = 1 << 17  # a chunk and its temporaries stay in a core's cache


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # tensor[start:stop], in fp32 unless it has `codes`
    row_group: int = 1  # start and stop are multiples of this
    keep_f32: bool = False  # whatever the file's weight type
    codes: bool = False  # it is quantized already: a row is groups of paroquant.CODES
    rotation: tuple["PlannedTensor", ...] = ()  # of its inputs. Each has a row for each group of those

    def chunks(self) -> Iterator[tuple[int, int]]:
        step = max(1, _CHUNK_VALUES // (self.row_group * math.prod(self.shape[1:]))) * self.row_group
        return ((start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step))

    def mapped(
        self, change: Callable[[NDArray[np.float32]], NDArray[np.float32]], shape: tuple[int, ...] | None = None
    ) -> "PlannedTensor":
        """`change` is applied chunk by chunk, so it must treat rows independently."""

        def read(start: int, stop: int) -> NDArray[np.float32]:
            return np.ascontiguousarray(change(self.read(start, stop)))

        return replace(self, shape=shape or self.shape, read=read)

    def reordered(self, order: Sequence[int]) -> "PlannedTensor":
        """With the rows cut into len(order) equal groups, group i of the result is group order[i] of this tensor."""
        size = self.shape[0] // len(order)

        def read(start: int, stop: int) -> NDArray[np.float32]:
            groups = order[start // size : stop // size]
            return np.concatenate([self.read(group * size, (group + 1) * size) for group in groups])

        return replace(self, read=read, row_group=size)


def stacked(tensors: Sequence[PlannedTensor]) -> PlannedTensor:
    """Along a new first axis, under the first one's name."""
    shape = tensors[0].shape

    def read(start: int, stop: int) -> NDArray[np.float32]:
        return np.stack([tensor.read(0, shape[0]) for tensor in tensors[start:stop]])

    if len({tensor.codes for tensor in tensors}) > 1:
        raise LocalspecError(
            f"Only some of the experts of {tensors[0].name} are quantized. Download the checkpoint again."
        )
    return replace(tensors[0], shape=(len(tensors), *shape), read=read)


class Weights:
    """Hands out each of a checkpoint's tensors once, so that a missing, misshapen or unknown one is noticed."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        """Only the shards with a tensor whose name starts with `prefix` need be there."""
        self.folder, tensors = folder, open_tensors(folder, prefix)
        # Older checkpoints store the RoPE frequencies, which follow from the configuration.
        self._left = {name: tensor for name, tensor in tensors.items() if not name.endswith(".rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def leave_out(self, prefix: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not name.startswith(prefix)}

    def nest_under(self, prefix: str) -> None:
        """For a model that was saved without the class that holds its head, so that its names lack the prefix."""
        self._left = {prefix + name.removeprefix(prefix): tensor for name, tensor in self._left.items()}

    def take(self, name: str, gguf_name: str, shape: tuple[int, ...]) -> PlannedTensor:
        return PlannedTensor(gguf_name, shape, self._take_stored(name, shape).read)

    def _take_stored(self, name: str, shape: tuple[int, ...], types: Sequence[str] = FLOATS) -> StoredTensor:
        if name not in self._left:
            raise LocalspecError(f"{self.folder} lacks the tensor {name}. Download the whole checkpoint.")
        stored = self._left.pop(name)
        if stored.shape != shape:
            raise LocalspecError(
                f"{stored.path}: tensor {name} has the shape {list(stored.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that belongs to these weights."
            )
        if stored.dtype not in types:
            raise unsupported(stored.path, f"the type {stored.dtype!r} for tensor {name!r}")
        return stored

    def require_all_taken(self, prefix: str = "") -> None:
        if left := [name for name in self._left if name.startswith(prefix)]:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise unsupported(self.folder, f"the unknown tensor {min(left)!r}{more}")
