"""A memory-mapped GGUF model, in one file or split over several."""

import mmap
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.files.gguf_header import HeaderError, parse_header
from localspec.files.metadata import Metadata
from localspec.files.split_names import parse_split_name


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # numpy order: [out, in]
    data: NDArray[np.uint8] = field(repr=False)  # one dimension, read-only
    mapped_at: tuple[mmap.mmap, int] | None = field(default=None, repr=False)  # the map, and where data starts in it

    def release(self, start: int = 0, stop: int | None = None) -> None:
        """Drops data[start:stop] from resident memory. It stays readable: the pages come back from the file."""
        start, stop, _ = slice(start, stop).indices(self.data.size)
        if self.mapped_at is None or start >= stop:
            return
        mapping, offset = self.mapped_at
        first_page = (offset + start) // mmap.PAGESIZE * mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, first_page, offset + stop - first_page)


@dataclass(frozen=True, eq=False)
class GgufFile:
    path: Path  # of a split model, the first part
    metadata: Metadata
    tensors: Mapping[str, GgufTensor] = field(repr=False)
    size_bytes: int  # of all parts


def open_gguf(path: Path) -> GgufFile:
    """Maps a model, from any of its parts. The maps live as long as any tensor's data does."""
    file = _open_part(path)
    return _join_parts(file) if file.metadata.integer("split.count", 1) > 1 else file


def _open_part(path: Path) -> GgufFile:
    try:
        mapping = _map_file(path)
        header = parse_header(mapping)
    except HeaderError as error:
        raise LocalspecError(f"{path} {error}") from None
    except FileNotFoundError:
        raise LocalspecError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}.") from None
    mapping.madvise(mmap.MADV_DONTNEED)  # the header now lives in Python objects

    tensors = {}
    for entry in header.tensors:
        start = header.data_start + entry.offset
        data = np.frombuffer(mapping, np.uint8, entry.size_bytes, start)
        tensors[entry.name] = GgufTensor(entry.name, entry.type, entry.shape, data, (mapping, start))
    return GgufFile(path, Metadata(path, header.values), tensors, len(mapping))


def _map_file(path: Path) -> mmap.mmap:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise HeaderError("is a folder", "Name a .gguf file, or run `localspec convert` on a checkpoint")
    if not stat.S_ISREG(status.st_mode):
        raise HeaderError("is not a regular file", "Save the model to disk first")
    if status.st_size == 0:
        raise HeaderError("is empty")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _join_parts(opened: GgufFile) -> GgufFile:
    count = opened.metadata.integer("split.count")
    split = parse_split_name(opened.path.name)
    if split is None or len(split.parts) != count:
        number = opened.metadata.integer("split.no") + 1
        raise LocalspecError(
            f"{opened.path} is part {number} of {count}, but is not named so. "
            f"Rename it to NAME-{number:05}-of-{count:05}.gguf, with the other parts beside it."
        )

    parts = []
    tensors: dict[str, GgufTensor] = {}
    for index, name in enumerate(split.parts):
        path = opened.path.with_name(name)
        if not path.exists():
            raise LocalspecError(f"{path} is missing: it is part {index + 1} of {count}. Download it to that folder.")
        part = opened if path == opened.path else _open_part(path)
        if (part.metadata.integer("split.no"), part.metadata.integer("split.count")) != (index, count):
            raise LocalspecError(f"{path} does not hold part {index + 1} of {count}. Download it again.")
        if repeated := tensors.keys() & part.tensors.keys():
            raise LocalspecError(f"{path} repeats the tensor {min(repeated)!r}. Download all the parts again.")
        tensors |= part.tensors
        parts.append(part)

    first = parts[0]
    expected = first.metadata.integer("split.tensors.count")
    if len(tensors) != expected:
        raise LocalspecError(
            f"{first.path} and its other parts hold {len(tensors)} tensors, not {expected}. Download them again."
        )
    return GgufFile(first.path, first.metadata, tensors, sum(part.size_bytes for part in parts))
