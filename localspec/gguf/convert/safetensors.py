"""A checkpoint's tensors, read a few rows at a time. The safetensors package cannot give BF16 to numpy."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.files.disk import read_error
from localspec.gguf.convert.settings import Settings, damaged, unsupported

FLOATS = ("F32", "F16", "BF16")
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I32": "<i4", "I16": "<i2"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """tensor[start:stop], with floats as fp32. Read rather than mapped, so that resident memory stays small."""
        stored = np.empty((stop - start, *self.shape[1:]), _STORAGE[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * stored.strides[0])
                if file.readinto(stored.data) != stored.nbytes:
                    raise damaged(self.path, "it shrank while it was being read")
        except OSError as error:
            raise read_error(self.path, error) from None
        if self.dtype == "BF16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False) if self.dtype in FLOATS else stored


def shard_names(index: Path, prefix: str = "") -> list[str]:
    """The files that a model.safetensors.index.json lists, for the tensors whose names start with `prefix`."""
    names = [name for key, name in Settings.load(index).get("weight_map", dict).items() if key.startswith(prefix)]
    if not all(isinstance(name, str) and name.isprintable() and name == Path(name).name for name in names):
        raise damaged(index, "its weight_map names something other than a file beside it")
    return sorted(set(names))


def open_tensors(folder: Path, prefix: str = "") -> dict[str, StoredTensor]:
    index = folder / "model.safetensors.index.json"
    single = folder / "model.safetensors"
    if single.exists():
        return _read_table(single)
    if not index.exists():
        raise LocalspecError(f"{folder} holds no {single.name}. Only safetensors checkpoints can be converted.")
    tensors: dict[str, StoredTensor] = {}
    for name in shard_names(index, prefix):
        shard = _read_table(folder / name)
        if repeated := tensors.keys() & shard.keys():
            raise damaged(folder / name, f"it repeats the tensor {min(repeated)!r} of another shard")
        tensors |= shard
    return tensors


def _read_table(path: Path) -> dict[str, StoredTensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise LocalspecError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
            data_start = 8 + int.from_bytes(start, "little")
            if data_start > min(file_bytes, _MAX_HEADER_BYTES):
                raise damaged(path, "it is cut short, or is not a safetensors file")
            table = json.loads(file.read(data_start - 8))
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}. Download the whole checkpoint.") from None
    except (ValueError, RecursionError):
        raise damaged(path, "its table of tensors is not JSON") from None
    if not isinstance(table, dict):
        raise damaged(path, "its table of tensors is not a JSON object")

    tensors, entries = {}, Settings(path, table)
    for name in table.keys() - {"__metadata__"}:
        entry = entries.section(name)
        dtype, shape, span = entry.get("dtype", str), entry.get("shape", list), entry.get("data_offsets", list)
        if dtype not in _STORAGE:
            raise unsupported(path, f"the type {dtype!r} for tensor {name!r}")
        if (
            len(span) != 2
            or not all(type(number) is int and number >= 0 for number in (*shape, *span))
            or span[1] - span[0] != math.prod(shape) * np.dtype(_STORAGE[dtype]).itemsize
        ):
            raise damaged(path, f"the size of tensor {name!r} does not match its shape")
        if data_start + span[1] > file_bytes:
            raise damaged(path, "it is cut short")
        tensors[name] = StoredTensor(path, dtype, tuple(shape), data_start + span[0])
    return tensors
