"""The header of a new GGUF file. The caller appends the tensors, each padded to the default alignment."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, GGUFWriter

from localspec.errors import LocalspecError


def stored_bytes(shape: tuple[int, ...], tensor_type: GGMLQuantizationType) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[tensor_type]
    return math.prod(shape) // block_values * block_bytes


def padding(offset: int) -> bytes:
    return bytes(-offset % GGUF_DEFAULT_ALIGNMENT)


def require_replaceable(output: Path) -> None:
    """A slip in the output's name must not cost the user a file of another kind."""
    if output.is_file():
        with output.open("rb") as file:
            if file.read(4) in (b"GGUF", b""):
                return
    if output.exists():
        raise LocalspecError(f"{output} exists and is not a GGUF file. Choose another name for the output.")


def write_header(
    path: Path,
    architecture: str,
    keys: Mapping[str, Any],
    tensors: Iterable[tuple[str, tuple[int, ...], GGMLQuantizationType]],
) -> None:
    """An int is stored as u32, a float as f32, and a numpy array as u64."""
    writer = GGUFWriter(path, architecture)
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, np.int32):
            writer.add_int32(key, int(value))
        elif isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)
        elif value == []:  # the gguf package cannot store one
            continue
        elif isinstance(value, list):
            # Naming the type of the items spares a check of each, which is slow on a large vocabulary.
            writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]))
        else:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, shape, tensor_type in tensors:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), stored_bytes(shape, tensor_type), tensor_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
