"""Writes a converted model, chunk by chunk."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
)
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.files.conversion_types import CONVERSION_VERSION, conversion_type
from localspec.files.convert.encode import NotFiniteError, encode
from localspec.files.convert.families import convert_network, require_known_family
from localspec.files.convert.plan import PlannedTensor, Weights
from localspec.files.convert.settings import Keys, Settings
from localspec.files.convert.tokenizer import convert_tokenizer
from localspec.files.disk import atomic_output

_MAX_THREADS = 4  # beyond this they queue for the interpreter lock
_CHUNKS_AHEAD = 32  # bounds the memory in use
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}

_Typed = list[tuple[PlannedTensor, GGMLQuantizationType]]


def convert_checkpoint(
    checkpoint: Path, output: Path, weight_type: str, progress: Callable[[int, int], None] | None = None
) -> None:
    """`output` appears whole or not at all. `progress` gets the bytes of weights written, and their total."""
    weight_type = conversion_type(weight_type)
    if not checkpoint.is_dir():
        raise LocalspecError(f"{checkpoint} is not a folder. Name the folder that holds config.json.")
    config = Settings.load(checkpoint / "config.json")
    generation = Settings.load(checkpoint / "generation_config.json", optional=True)
    require_known_family(config)
    network = convert_network(config, Weights(checkpoint))
    keys = _general_keys(checkpoint, weight_type, generation)
    keys |= {f"{network.architecture}.{key}": value for key, value in network.keys.items()}
    keys |= convert_tokenizer(checkpoint, config, generation)
    tensors = _choose_types(network.tensors, GGMLQuantizationType[weight_type])
    total = sum(_size_bytes(*typed) for typed in tensors)

    with atomic_output(output, total) as temporary:
        _require_replaceable(output)
        _write_header(temporary, network.architecture, keys, tensors)
        threads = min(_MAX_THREADS, os.cpu_count() or 1)
        with temporary.open("ab") as file, ThreadPoolExecutor(threads) as pool:
            done = 0
            for tensor, tensor_type in tensors:
                file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
                for chunk in _encoded_chunks(pool, tensor, tensor_type, checkpoint):
                    done += file.write(chunk.data)
                    if progress:
                        progress(done, total)
            file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))


def _require_replaceable(output: Path) -> None:
    """A slip in the output's name must not cost the user a file of another kind."""
    if output.is_file():
        with output.open("rb") as file:
            if file.read(4) in (b"GGUF", b""):
                return
    if output.exists():
        raise LocalspecError(f"{output} exists and is not a GGUF file. Choose another name for the output.")


def _general_keys(checkpoint: Path, weight_type: str, generation: Settings) -> Keys:
    folder = checkpoint.resolve()
    # In the hub's cache a checkpoint is models--OWNER--NAME/snapshots/COMMIT.
    name = folder.parent.parent.name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name
    keys: Keys = {
        "general.name": os.fsencode(name).decode(errors="replace"),
        "general.file_type": int(LlamaFileType["ALL_F32" if weight_type == "F32" else f"MOSTLY_{weight_type}"]),
        "general.quantization_version": GGML_QUANT_VERSION,
        "localspec.conversion_version": CONVERSION_VERSION,
    }
    for option, key in _SAMPLING_KEYS.items():
        if option in generation.values:
            keys[f"general.sampling.{key}"] = generation.get(option, float)
    if "top_k" in generation.values:
        keys["general.sampling.top_k"] = np.int32(np.clip(generation.get("top_k", int), 0, 2**31 - 1))
    return keys


def _choose_types(tensors: list[PlannedTensor], wanted: GGMLQuantizationType) -> _Typed:
    head = "output.weight" if any(tensor.name == "output.weight" for tensor in tensors) else "token_embd.weight"

    def choose(tensor: PlannedTensor) -> GGMLQuantizationType:
        if len(tensor.shape) == 1:
            return GGMLQuantizationType.F32
        if tensor.shape[-1] % GGML_QUANT_SIZES[wanted][0]:
            return GGMLQuantizationType.F16
        if tensor.name == head and wanted == GGMLQuantizationType.Q4_0:
            return GGMLQuantizationType.Q8_0  # the head's errors go straight into the logits
        return wanted

    return [(tensor, choose(tensor)) for tensor in tensors]


def _size_bytes(tensor: PlannedTensor, tensor_type: GGMLQuantizationType) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[tensor_type]
    return math.prod(tensor.shape) // block_values * block_bytes


def _write_header(path: Path, architecture: str, keys: Keys, tensors: _Typed) -> None:
    writer = GGUFWriter(path, architecture)
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, np.int32):
            writer.add_int32(key, int(value))
        elif isinstance(value, list):
            writer.add_array(key, value)
        else:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for tensor, tensor_type in tensors:
        size_bytes = _size_bytes(tensor, tensor_type)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size_bytes, raw_dtype=tensor_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _encoded_chunks(
    pool: ThreadPoolExecutor, tensor: PlannedTensor, tensor_type: GGMLQuantizationType, checkpoint: Path
) -> Iterator[NDArray[np.uint8]]:
    def encode_rows(start: int, stop: int) -> NDArray[np.uint8]:
        try:
            return encode(tensor.read(start, stop), tensor_type)
        except NotFiniteError:
            raise LocalspecError(
                f"{checkpoint}: {tensor.name} holds values that are NaN, infinite or too large for "
                f"{tensor_type.name}. Convert to BF16; if that fails too, the checkpoint is damaged."
            ) from None

    pending: deque[Future[NDArray[np.uint8]]] = deque()
    for rows in tensor.chunks():
        pending.append(pool.submit(encode_rows, *rows))
        if len(pending) == _CHUNKS_AHEAD:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
