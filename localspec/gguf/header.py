"""The header of one GGUF file. Every length and offset in it is checked before it is used."""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

# Far above any real model, and low enough that a damaged count cannot exhaust memory.
MAX_ENTRIES = 1 << 20  # keys, and tensors
MAX_ARRAY_ITEMS = 1 << 24  # in all arrays together
MAX_HEADER_BYTES = 1 << 29
MAX_NAME_BYTES = 1024
MAX_NESTING = 4
MAX_DIMENSIONS = 4

_VERSIONS = (2, 3)  # one layout; version 1 had 32-bit lengths
_LENGTH = struct.Struct("<Q")
_SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class HeaderError(Exception):
    """A message that follows the file's name."""

    def __init__(self, cause: str, cure: str = "Download or convert it again") -> None:
        super().__init__(f"{cause}. {cure}.")


class LongerHeaderError(Exception):
    """The header extends past the bytes that were read."""


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # numpy order
    offset: int  # from the start of the tensor data
    size_bytes: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    tensors: list[TensorEntry]
    data_start: int


def parse_header(content: bytes, file_bytes: int) -> Header:
    """`content` is the start of a file of `file_bytes`. The tensors are aligned, disjoint and inside the file."""
    _check_magic(content[:512])
    reader = _Reader(content, file_bytes)
    _check_version(reader.integer("I"))
    tensor_count = reader.count("tensors", MAX_ENTRIES)
    key_count = reader.count("keys", MAX_ENTRIES)

    values: dict[str, Any] = {}
    for _ in range(key_count):
        key = reader.name()
        if key in values:
            raise HeaderError(f"has the key {key!r} twice")
        values[key] = reader.values(reader.integer("I"), 1)[0]

    alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise HeaderError("has a general.alignment that is not a power of two")

    reader.section = "tensor table"
    tensors = [_read_tensor(reader) for _ in range(tensor_count)]
    data_start = reader.position + -reader.position % alignment
    _check_placement(tensors, alignment, file_bytes - data_start)
    return Header(values, tensors, data_start)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if b"GGUF".startswith(start):
        raise HeaderError("is cut short in its header" if start else "is empty")
    if start.startswith(b"version https://git-lfs"):
        raise HeaderError("is a Git LFS pointer, not the model", "Run `git lfs pull` in its repository")
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise HeaderError("is an HTML page, not a model", "Download the file itself, not the page that shows it")
    if start[8:10] == b'{"':
        raise HeaderError("is a safetensors file, not a GGUF", "Run `localspec convert` on its folder")
    raise HeaderError("is not a GGUF file", "Name a .gguf model")


def _check_version(version: int) -> None:
    if version in _VERSIONS:
        return
    if version and version & 0xFFFF == 0:
        raise HeaderError("is big-endian", "Use a little-endian GGUF of this model")
    raise HeaderError(f"has GGUF version {version}", "Use a GGUF of version 2 or 3")


class _Reader:
    """A cursor that never moves past the end of the content."""

    def __init__(self, content: bytes, file_bytes: int) -> None:
        self.position = len(b"GGUF")
        self.section = "header"
        self._content, self._file_bytes = content, file_bytes
        self._end = min(len(content), MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS

    def scalars(self, code: str, count: int) -> list[Any]:
        start = self.position
        self.position += struct.calcsize(f"<{code}") * count
        if self.position > self._end:
            raise self._past_end()
        return list(struct.unpack_from(f"<{count}{code}", self._content, start))

    def integer(self, code: str) -> int:
        return int(self.scalars(code, 1)[0])

    def count(self, what: str, limit: int) -> int:
        count = self.integer("Q")
        if count > limit:
            raise HeaderError(f"is damaged: its {self.section} claims {count} {what}")
        return count

    def name(self) -> str:
        start = self.position
        self.count("bytes for a name", MAX_NAME_BYTES)
        self.position = start
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # Opening a model spends its time in this loop, on the tokens and merges.
        content, position, end, read_length = self._content, self.position, self._end, _LENGTH.unpack_from
        strings = []
        try:
            for _ in range(count):
                start = position + 8
                position = start + read_length(content, position)[0]
                if position > end:
                    raise self._past_end()
                strings.append(content[start:position].decode())
        except struct.error:
            raise self._past_end() from None
        except UnicodeDecodeError:
            raise HeaderError(f"is damaged: its {self.section} holds text that is not UTF-8") from None
        self.position = position
        return strings

    def values(self, value_type: int, count: int, depth: int = 0) -> list[Any]:
        if value_type in _SCALAR_FORMATS:
            return self.scalars(_SCALAR_FORMATS[value_type], count)
        if value_type == GGUFValueType.STRING:
            return self.strings(count)
        if value_type != GGUFValueType.ARRAY:
            raise HeaderError(f"is damaged: a key has the unknown value type {value_type}")
        if depth == MAX_NESTING:
            raise HeaderError(f"is damaged: its arrays nest more than {MAX_NESTING} deep")
        return [self._array(depth + 1) for _ in range(count)]

    def _array(self, depth: int) -> list[Any]:
        item_type = self.integer("I")
        count = self.count("items for an array", self._items_left)
        self._items_left -= count
        return self.values(item_type, count, depth)

    def _past_end(self) -> Exception:
        if self._end < min(self._file_bytes, MAX_HEADER_BYTES):
            return LongerHeaderError()
        if self._end < self._file_bytes:
            return HeaderError(f"is damaged: its {self.section} runs past {MAX_HEADER_BYTES} bytes")
        return HeaderError(f"is cut short in its {self.section}")


def _read_tensor(reader: _Reader) -> TensorEntry:
    name = reader.name()
    rank = reader.integer("I")
    if not 1 <= rank <= MAX_DIMENSIONS:
        raise HeaderError(f"is damaged: tensor {name!r} has {rank} dimensions")
    shape = tuple(reversed(reader.scalars("Q", rank)))
    if 0 in shape:
        raise HeaderError(f"is damaged: tensor {name!r} has the empty shape {list(shape)}")
    type_id = reader.integer("I")
    if type_id not in GGML_QUANT_SIZES:
        raise HeaderError(f"stores tensor {name!r} in the unknown weight type {type_id}", "Use another quantization")
    weight_type = GGMLQuantizationType(type_id)
    block_values, block_bytes = GGML_QUANT_SIZES[weight_type]
    if shape[-1] % block_values:
        raise HeaderError(
            f"is damaged: tensor {name!r} has rows of {shape[-1]} values, "
            f"but {weight_type.name} comes in blocks of {block_values}"
        )
    return TensorEntry(name, weight_type, shape, reader.integer("Q"), math.prod(shape) // block_values * block_bytes)


def _check_placement(tensors: list[TensorEntry], alignment: int, data_bytes: int) -> None:
    in_file_order = sorted(tensors, key=lambda tensor: tensor.offset)
    names = set()
    for tensor in in_file_order:
        if tensor.name in names:
            raise HeaderError(f"has the tensor {tensor.name!r} twice")
        names.add(tensor.name)
        if tensor.offset % alignment:
            raise HeaderError(f"is damaged: tensor {tensor.name!r} is not aligned to {alignment} bytes")
    for first, second in itertools.pairwise(in_file_order):
        if first.offset + first.size_bytes > second.offset:
            raise HeaderError(f"is damaged: tensors {first.name!r} and {second.name!r} overlap")
    for tensor in in_file_order:
        if tensor.offset + tensor.size_bytes > data_bytes:
            missing = in_file_order[-1].offset + in_file_order[-1].size_bytes - data_bytes
            raise HeaderError(f"is cut short in tensor {tensor.name!r}: {missing} bytes are missing")
