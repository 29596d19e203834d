"""Strict reading of a model's settings and tensors."""

from collections.abc import Collection
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from localspec.errors import LocalspecError
from localspec.gguf import rotations
from localspec.gguf.dequantize import decode_rows
from localspec.gguf.metadata import LARGEST_AMOUNT
from localspec.gguf.reader import GgufFile, GgufTensor
from localspec.program.operands import Matrix, RMSNorm, Table, Vector
from localspec.program.rotation import GROUP, Rotation, pack_rotation

_NAMES_SHOWN = 4
# Far above any real model. Kernels count the values of a pass's rows in 32 bits, and these keep them in range.
MAX_INPUTS, MAX_VOCABULARY = 1 << 17, 1 << 20
MAX_HEADS, MAX_EXPERT_HIDDEN = 1 << 10, 1 << 15

_ROTATIONS: WeakKeyDictionary[GgufTensor, Rotation] = WeakKeyDictionary()  # planning reads a model many times


class Weights:
    """Hands out each tensor against the shape that the model expects, and knows which were never asked for."""

    def __init__(self, file: GgufFile) -> None:
        self.metadata = file.metadata
        self.architecture = file.metadata.string("general.architecture")
        self._file = file
        self._unused = dict.fromkeys(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def refusal(self, cause: str) -> LocalspecError:
        return LocalspecError(f"{self._file.path} {cause}. Use another GGUF file.")

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def size(self, name: str, default: int | None = None, *, most: int = 2**31 - 1, layer: int | None = None) -> int:
        """A positive whole setting of the architecture. With `layer`, the file may give each layer its own."""
        key = self.key(name)
        value = self._integer(key, default, layer)
        if not 0 < value <= most:
            raise self.refusal(f"sets {key} to {value}, and localspec runs 1 to {most}")
        return value

    def count(self, name: str, *, layer: int | None = None) -> int:
        """A whole setting that may be 0 or absent."""
        return self.size(name, layer=layer) if self._integer(self.key(name), 0, layer) else 0

    def _integer(self, key: str, default: int | None, layer: int | None) -> int:
        if layer is None or not self.metadata.is_list(key):
            return self.metadata.integer(key) if default is None else self.metadata.integer(key, default)
        if layer >= len(values := self.metadata.integers(key)):
            raise self.refusal(f"has {len(values)} entries in {key}, and none for layer {layer}")
        return values[layer]

    def vocabulary(self) -> int:
        if not 0 < (tokens := len(self.metadata.strings("tokenizer.ggml.tokens"))) <= MAX_VOCABULARY:
            raise self.refusal(f"has {tokens} tokens, and localspec runs 1 to {MAX_VOCABULARY}")
        return tokens

    def pattern(self, name: str, length: int) -> list[bool] | None:
        """One flag for each layer, if the file has the setting."""
        flags = self.metadata.flags(self.key(name), None)
        if flags is not None and len(flags) != length:
            raise self.refusal(f"has {len(flags)} entries in {self.key(name)}, not {length}")
        return flags

    def refuse_keys(self, prefixes: Collection[str], feature: str) -> None:
        for key in self.metadata.keys():  # noqa: SIM118 (not a dict)
            if key.startswith(tuple(prefixes)):
                raise self.refusal(f"{feature} ({key!r}), which localspec does not implement")

    def amount(self, name: str, default: float | None = None) -> float:
        """A positive real setting of the architecture."""
        key = self.key(name)
        value = self.metadata.number(key) if default is None else self.metadata.number(key, default)
        if not 1 / LARGEST_AMOUNT <= value <= LARGEST_AMOUNT:
            raise self.refusal(f"sets {key} to {value}, which is impossible")
        return value

    def optional_amount(self, name: str) -> float:
        """A real setting that may be 0 or absent."""
        return self.amount(name) if self.metadata.number(self.key(name), 0) else 0.0

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise self.refusal(f"lacks the tensor {name}")
        return self._file.tensors[name].shape

    def tensor(self, name: str, *shape: int) -> GgufTensor:
        # Each matrix's outputs are another's inputs, a few times those, or the vocabulary. So this bounds them too.
        if len(shape) > 1 and shape[-1] > MAX_INPUTS:
            raise self.refusal(f"needs rows of {shape[-1]} in the tensor {name}, and localspec runs up to {MAX_INPUTS}")
        if (found := self.shape_of(name)) != shape:
            raise self.refusal(f"has the tensor {name} in the shape {list(found)}, not {list(shape)}")
        self._unused.pop(name, None)
        return self._file.tensors[name]

    def vector(self, name: str, *shape: int) -> Vector:
        with np.errstate(all="ignore"):
            values = decode_rows(self.tensor(name, *shape))
        if not np.isfinite(values).all():
            raise self.refusal(f"is damaged: the tensor {name} holds values that are not numbers")
        return values

    def norm(self, stem: str, width: int) -> RMSNorm:
        return self.norm_with(self.vector(f"{stem}.weight", width))

    def stream_norm(self, stem: str, streams: int, width: int) -> RMSNorm:
        """Of residual streams that lie side by side. Files store its weight flat, or with a row for each."""
        shape = (streams, width) if len(self.shape_of(f"{stem}.weight")) == 2 else (streams * width,)
        return self.norm_with(self.vector(f"{stem}.weight", *shape).ravel())

    def norm_with(self, weight: Vector) -> RMSNorm:
        return RMSNorm(weight, self.amount("attention.layer_norm_rms_epsilon"))

    def bias(self, stem: str, *shape: int) -> Vector | None:
        return self.vector(f"{stem}.bias", *shape) if f"{stem}.bias" in self else None

    def matrix(self, stem: str, outputs: int, inputs: int) -> Matrix:
        weight = self.tensor(f"{stem}.weight", outputs, inputs)
        return Matrix(weight, self.bias(stem, outputs), self._scales(stem, 1), rotation=self._rotation(stem, inputs))

    def row(self, stem: str, inputs: int) -> Matrix:
        """A matrix of one output, which files store as a vector."""
        name = f"{stem}.weight"
        shape = (1, inputs) if name in self and len(self._file.tensors[name].shape) == 2 else (inputs,)
        return Matrix(replace(self.tensor(name, *shape), shape=(1, inputs)))

    def stacked(self, fused: str, parts: dict[str, int], inputs: int) -> list[Matrix]:
        """Matrices whose outputs lie side by side: the fused one if the file has it, else its parts."""
        found = {fused: sum(parts.values())} if f"{fused}.weight" in self else parts
        return [self.matrix(stem, outputs, inputs) for stem, outputs in found.items()]

    def expert_matrix(self, stem: str, experts: int, outputs: int, inputs: int) -> Matrix:
        weight = self.tensor(f"{stem}.weight", experts, outputs, inputs)
        rotation = None if stem.endswith("ffn_up_exps") else self._rotation(stem, inputs)  # which takes the gate's
        return Matrix(weight, self.bias(stem, experts, outputs), self._scales(stem, experts), rotation=rotation)

    def table(self, stem: str, entries: int, width: int) -> Table:
        scales = self._scales(stem, 1)
        return Table(self.tensor(f"{stem}.weight", entries, width), 1.0 if scales is None else float(scales[0]))

    def _scales(self, stem: str, experts: int) -> Vector | None:
        self._unused.pop(f"{stem}.input_scale", None)  # for activations in the weights' format, which these never are
        name = f"{stem}.scale"
        if name not in self:
            return None
        return np.resize(self.vector(name, 1 if self._file.tensors[name].shape == (1,) else experts), experts)

    def _rotation(self, stem: str, inputs: int) -> Rotation | None:
        """Only a layer's matrices may have one."""
        shapes = rotations.rotation_shapes(stem, inputs)
        if not (stem.startswith("blk.") and any(name in self for name in shapes)):
            return None
        if (version := self.metadata.integer(rotations.VERSION_KEY, 0)) != rotations.VERSION:
            raise self.refusal(f"has rotations of version {version}, and this localspec reads {rotations.VERSION}")
        if inputs % GROUP:
            raise self.refusal(f"rotates the {inputs} inputs of {stem}, which are no whole groups of {GROUP}")
        tensors = [self.tensor(name, *shape) for name, shape in shapes.items()]
        if tensors[0] not in _ROTATIONS:
            scales, pairs, angles = (self.vector(name, *shape) for name, shape in shapes.items())
            if not (np.sort(pairs) == np.arange(GROUP)).all():
                raise self.refusal(f"is damaged: a round of {stem}.paro_pairs does not hold each column once")
            _ROTATIONS[tensors[0]] = pack_rotation(scales, pairs, angles)
        return _ROTATIONS[tensors[0]]

    def skip(self, *stems: str) -> None:
        self._unused = {name: None for name in self._unused if not {name, name.rpartition(".")[0]} & {*stems}}

    def refuse_unused(self) -> None:
        if names := list(self._unused):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
            raise self.refusal(f"has tensors that are no part of a {self.architecture} model: {shown}{more}")
