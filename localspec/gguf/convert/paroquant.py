"""ParoQuant checkpoints: 4-bit codes in AWQ's layout, for inputs that are rotated first."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from localspec.gguf.convert.encode import encode
from localspec.gguf.convert.plan import PlannedTensor, Weights
from localspec.gguf.convert.safetensors import StoredTensor
from localspec.gguf.convert.settings import Settings, damaged, unsupported
from localspec.gguf.rotations import GROUP, ROUNDS, rotation_shapes

CODES = np.dtype([("scale", "<f4"), ("zero", "u1"), ("codes", "u1", GROUP)])  # a weight is scale * (code - zero)
_BLOCK = 32
_SHIFTS = 4 * np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # where each of a word's eight outputs lies in it
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj")


def is_paroquant(config: Settings) -> bool:
    """Raises for any other quantization."""
    if "quantization_config" not in config.values:
        return False
    settings = config.section("quantization_config")
    if settings.get("quant_method", str, "") != "paroquant":
        raise unsupported(config.path, "weights that are already quantized (quantization_config), and not by ParoQuant")
    bits, group, rounds = (settings.size(key) for key in ("bits", "group_size", "krot"))
    if (bits, group) != (4, GROUP) or rounds > ROUNDS:
        raise unsupported(config.path, f"ParoQuant of {bits} bits in groups of {group}, with {rounds} rotations")
    return True


class ParoWeights(Weights):
    """Where a layer's matrix is quantized, it hands out its codes and its rotation."""

    def __init__(self, folder: Path, config: Settings) -> None:
        super().__init__(folder)
        self._rounds = config.section("quantization_config").size("krot")
        self._by_output, self._lock = lru_cache(4)(_by_output), threading.Lock()

    def take(self, name: str, gguf_name: str, shape: tuple[int, ...]) -> PlannedTensor:
        stem = name.removesuffix(".weight")
        if f"{stem}.qweight" not in self or len(shape) != 2 or not gguf_name.startswith("blk."):
            return super().take(name, gguf_name, shape)
        outputs, inputs = shape
        if inputs % GROUP or outputs % 8:
            raise unsupported(self.folder, f"a quantized {stem} of {outputs} x {inputs}")
        stored = (
            self._take_stored(f"{stem}.qweight", (inputs, outputs // 8), ["I32"]),
            self._take_stored(f"{stem}.qzeros", (inputs // GROUP, outputs // 8), ["I32"]),
            self._take_stored(f"{stem}.scales", (inputs // GROUP, outputs)),
        )

        def read(start: int, stop: int) -> NDArray[np.void]:
            with self._lock:
                words, zeros, scales = self._by_output(*stored)
            rows, groups = np.arange(start, stop), np.empty((stop - start, inputs // GROUP), CODES)
            groups["scale"], groups["zero"] = scales[rows], _nibbles(zeros, rows)
            groups["codes"] = _nibbles(words, rows).reshape(len(rows), -1, GROUP)
            return groups

        prefix = f"{stem}."
        if expert := _EXPERT.fullmatch(stem):  # a layer's experts share theirs, which come with the first
            prefix = f"{expert[1]}.{'down' if expert[2] == 'down' else 'gate_up'}_weight_"
        shares = expert and not stem.endswith((".0.gate_proj", ".0.down_proj"))
        rotation = () if shares else self._rotation(prefix, gguf_name.removesuffix(".weight"), inputs)
        return PlannedTensor(gguf_name, shape, read, codes=True, rotation=rotation)

    def _rotation(self, prefix: str, stem: str, inputs: int) -> tuple[PlannedTensor, ...]:
        """Rounds that the checkpoint lacks turn by no angle."""
        rounds, groups = self._rounds, inputs // GROUP
        scales = self._take_stored(f"{prefix}channel_scales", (1, inputs))
        pairs = self._take_stored(f"{prefix}pairs", (rounds, inputs), ["I16", "I32"])
        theta = self._take_stored(f"{prefix}theta", (rounds, inputs // 2))

        def by_group(stored: StoredTensor, filler: NDArray[Any]) -> NDArray[Any]:
            values = np.tile(filler, (groups, ROUNDS, 1))
            values[:, :rounds] = stored.read(0, rounds).reshape(rounds, groups, -1).swapaxes(0, 1)
            return values

        def checked_pairs() -> NDArray[Any]:
            if not (np.sort(values := by_group(pairs, np.arange(GROUP))) == np.arange(GROUP)).all():
                raise damaged(pairs.path, f"a round of {prefix}pairs does not hold each column once")
            return values

        def planned(name: str, shape: tuple[int, ...], whole: Callable[[], NDArray[Any]]) -> PlannedTensor:
            return PlannedTensor(name, shape, lambda start, stop: whole()[start:stop].astype(np.float32), keep_f32=True)

        wholes = (
            lambda: scales.read(0, 1).reshape(groups, GROUP),
            checked_pairs,
            lambda: by_group(theta, np.zeros(GROUP // 2)),
        )
        return tuple(
            planned(*named, whole) for named, whole in zip(rotation_shapes(stem, inputs).items(), wholes, strict=True)
        )


def encode_codes(groups: NDArray[np.void], weight_type: GGMLQuantizationType) -> NDArray[np.uint8]:
    """Q4_1 keeps each code and scale, and rounds scale * zero to f16. Q5_0 is exact. Raises as `encode` does."""

    def halves(values: NDArray[np.float32]) -> NDArray[np.uint8]:
        return encode(np.ascontiguousarray(values), GGMLQuantizationType.F16).reshape(-1, 1, 2)

    groups = groups.ravel()
    codes = groups["codes"].reshape(len(groups), -1, _BLOCK)  # [group, block, value]
    if weight_type == GGMLQuantizationType.Q4_1:
        with np.errstate(all="ignore"):
            middle = halves(-groups["scale"] * groups["zero"])
    else:
        codes = codes + 16 - groups["zero"][:, None, None]
        middle, codes = np.packbits(codes >> 4, axis=-1, bitorder="little"), codes & 15
    blocks = np.empty((*codes.shape[:2], 2 + middle.shape[-1] + _BLOCK // 2), np.uint8)
    blocks[..., :2], blocks[..., 2:-16] = halves(groups["scale"]), middle
    words = np.ascontiguousarray(codes).view(np.uint64)  # eight codes each
    blocks[..., -16:] = (words[..., :2] | words[..., 2:] << np.uint64(4)).view(np.uint8)
    return blocks


def _by_output(*tensors: StoredTensor) -> list[NDArray[Any]]:
    """The checkpoint has a row for each input, and a GGUF one for each output."""
    return [np.ascontiguousarray(each.read(0, each.shape[0]).T) for each in tensors]


def _nibbles(words: NDArray[np.int32], outputs: NDArray[Any]) -> NDArray[np.uint8]:
    shifts = _SHIFTS[outputs % 8].astype(np.int32)[:, None]
    nibbles: NDArray[np.uint8] = (words[outputs // 8] >> shifts).astype(np.uint8) & 15
    return nibbles
