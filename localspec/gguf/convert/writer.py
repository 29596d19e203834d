"""Writes a converted model, chunk by chunk."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output
from localspec.gguf import rotations
from localspec.gguf.conversion_types import CONVERSION_VERSION, conversion_type
from localspec.gguf.convert.encode import encode
from localspec.gguf.convert.families import convert_network, language_model_config, require_known_family
from localspec.gguf.convert.paroquant import ParoWeights, encode_codes, is_paroquant
from localspec.gguf.convert.parts import Network
from localspec.gguf.convert.plan import PlannedTensor, Weights
from localspec.gguf.convert.pooling import read_pooling
from localspec.gguf.convert.settings import Keys, Settings, damaged
from localspec.gguf.convert.tokenizer import convert_tokenizer
from localspec.gguf.convert.vision import STORED_PREFIX, convert_tower, has_tower
from localspec.gguf.writer import padding, require_replaceable, stored_bytes, write_header

_MAX_THREADS = 4  # beyond this they contend for the GIL
_CHUNKS_AHEAD = 32  # bounds the memory in use
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}

Progress = Callable[[int, int], None]  # the bytes of weights written, and their total


@dataclass(frozen=True)
class Conversion:
    """A file whose settings and tensors' shapes have been checked, and that is yet to be written."""

    checkpoint: Path
    network: Network
    keys: Keys
    weight_type: str

    @contextmanager
    def staged(self, output: Path, progress: Progress) -> Iterator[None]:
        """Writes it on entry. `output` appears whole once the block has ended without an error, or not at all."""
        network, wanted = self.network, GGMLQuantizationType[self.weight_type]
        keys = self.keys | {f"{network.architecture}.{key}": value for key, value in network.keys.items()}
        head = "output.weight" if any(each.name == "output.weight" for each in network.tensors) else "token_embd.weight"
        tensors = [(each, _stored_type(each, wanted, head)) for each in network.tensors]
        table = [(tensor.name, tensor.shape, tensor_type) for tensor, tensor_type in tensors]
        total = sum(stored_bytes(shape, tensor_type) for _, shape, tensor_type in table)

        with atomic_output(output, total) as temporary:
            require_replaceable(output)
            try:
                write_header(temporary, network.architecture, keys, table)
            except UnicodeEncodeError:
                raise damaged(self.checkpoint, "a token or a chat template holds half a surrogate pair") from None
            threads = min(_MAX_THREADS, os.cpu_count() or 1)
            with temporary.open("ab") as file, ThreadPoolExecutor(threads) as pool:
                done = 0
                for tensor, tensor_type in tensors:
                    file.write(padding(file.tell()))
                    for chunk in _encoded_chunks(pool, tensor, tensor_type, self.checkpoint):
                        done += file.write(chunk.data)
                        progress(done, total)
                file.write(padding(file.tell()))
            yield


def convert_checkpoint(checkpoint: Path, output: Path, weight_type: str, progress: Progress = lambda *_: None) -> None:
    with model_conversion(checkpoint, weight_type).staged(output, progress):
        pass


def convert_mmproj(
    checkpoint: Path, output: Path, weight_type: str = "F16", progress: Progress = lambda *_: None
) -> bool:
    """False, with nothing written, if the checkpoint has no vision tower."""
    if not (conversion := mmproj_conversion(checkpoint, weight_type)):
        return False
    with conversion.staged(output, progress):
        return True


def model_conversion(checkpoint: Path, weight_type: str) -> Conversion:
    weight_type = conversion_type(weight_type)
    if not checkpoint.is_dir():
        raise LocalspecError(f"{checkpoint} is not a folder. Name the folder that holds config.json.")
    config = language_model_config(Settings.load(checkpoint / "config.json"))
    generation = Settings.load(checkpoint / "generation_config.json", optional=True)
    require_known_family(config)
    weights = ParoWeights(checkpoint, config) if is_paroquant(config) else Weights(checkpoint)
    if pooling := read_pooling(checkpoint, config):
        weights.leave_out("lm_head.")
        weights.nest_under("model.")
        config.values["tie_word_embeddings"] = True  # which is how a GGUF has no head
    network = convert_network(config, weights)
    keys = _general_keys(checkpoint, weight_type, generation)
    keys |= {f"{network.architecture}.pooling_type": int(pooling)} if pooling else {}
    keys |= {rotations.VERSION_KEY: rotations.VERSION} if isinstance(weights, ParoWeights) else {}
    keys |= convert_tokenizer(checkpoint, config, generation, embedding=bool(pooling))
    return Conversion(checkpoint, network, keys, weight_type)


def mmproj_conversion(checkpoint: Path, weight_type: str) -> Conversion | None:
    if not has_tower(weights := Weights(checkpoint, STORED_PREFIX)):
        return None
    keys = _general_keys(checkpoint, weight_type, Settings(checkpoint, {})) | {"general.type": "mmproj"}
    return Conversion(checkpoint, convert_tower(checkpoint, weights), keys, weight_type)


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


def _stored_type(tensor: PlannedTensor, wanted: GGMLQuantizationType, head: str) -> GGMLQuantizationType:
    if tensor.codes:  # a float type asks to lose nothing
        return GGMLQuantizationType.Q4_1 if GGML_QUANT_SIZES[wanted][0] > 1 else GGMLQuantizationType.Q5_0
    if len(tensor.shape) == 1 or tensor.keep_f32:
        return GGMLQuantizationType.F32
    if tensor.shape[-1] % GGML_QUANT_SIZES[wanted][0]:
        return GGMLQuantizationType.F16
    if tensor.name == head and wanted == GGMLQuantizationType.Q4_0:
        return GGMLQuantizationType.Q8_0  # the head's errors go straight into the logits
    return wanted


def _encoded_chunks(
    pool: ThreadPoolExecutor, tensor: PlannedTensor, tensor_type: GGMLQuantizationType, checkpoint: Path
) -> Iterator[NDArray[np.uint8]]:
    def encode_rows(start: int, stop: int) -> NDArray[np.uint8]:
        try:
            return (encode_codes if tensor.codes else encode)(tensor.read(start, stop), tensor_type)
        except FloatingPointError:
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
