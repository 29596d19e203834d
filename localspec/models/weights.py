"""Strict reading of a model's settings and tensors."""

import math

import numpy as np

from localspec.errors import LocalspecError
from localspec.files.decoding import decode_rows
from localspec.files.gguf_file import GgufFile, GgufTensor
from localspec.program.operands import Matrix, Norm, Vector

_NAMES_SHOWN = 4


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

    def size(self, name: str, default: int | None = None) -> int:
        """A positive whole setting of the architecture."""
        key = self.key(name)
        value = self.metadata.integer(key) if default is None else self.metadata.integer(key, default)
        if not 0 < value < 2**31:
            raise self.refusal(f"sets {key} to {value}, which is impossible")
        return value

    def amount(self, name: str, default: float | None = None) -> float:
        """A positive real setting of the architecture."""
        key = self.key(name)
        value = self.metadata.number(key) if default is None else self.metadata.number(key, default)
        if not 0 < value < math.inf:
            raise self.refusal(f"sets {key} to {value}, which is impossible")
        return value

    def tensor(self, name: str, *shape: int) -> GgufTensor:
        if name not in self:
            raise self.refusal(f"lacks the tensor {name}")
        tensor = self._file.tensors[name]
        if tensor.shape != shape:
            raise self.refusal(f"has the tensor {name} in the shape {list(tensor.shape)}, not {list(shape)}")
        self._unused.pop(name, None)
        return tensor

    def vector(self, name: str, *shape: int) -> Vector:
        values = decode_rows(self.tensor(name, *shape))
        if not np.isfinite(values).all():
            raise self.refusal(f"is damaged: the tensor {name} holds values that are not numbers")
        return values

    def norm(self, stem: str, width: int) -> Norm:
        return Norm(self.vector(f"{stem}.weight", width), self.amount("attention.layer_norm_rms_epsilon"))

    def bias(self, stem: str, outputs: int) -> Vector | None:
        return self.vector(f"{stem}.bias", outputs) if f"{stem}.bias" in self else None

    def matrix(self, stem: str, outputs: int, inputs: int) -> Matrix:
        return Matrix(self.tensor(f"{stem}.weight", outputs, inputs), self.bias(stem, outputs))

    def refuse_unused(self) -> None:
        if names := list(self._unused):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
            raise self.refusal(f"has tensors that are no part of a {self.architecture} model: {shown}{more}")
