"""What the reference ops see of one pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from localspec.files.decoding import decode_rows
from localspec.files.gguf_file import GgufTensor
from localspec.program.operands import Buffer, Norm, Tensor
from localspec.program.round_state import Span


def decode(tensor: GgufTensor) -> torch.Tensor:
    return torch.from_numpy(decode_rows(tensor))


@dataclass
class Frame:
    span: Span
    device: torch.device
    buffers: Mapping[Buffer, NDArray[Any]]
    decoded: Mapping[GgufTensor, torch.Tensor]
    tensors: dict[Tensor, torch.Tensor] = field(default_factory=dict)

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.arange(self.span.position, self.span.position + self.span.rows)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.array(array)).to(self.device)

    def weight(self, tensor: GgufTensor) -> torch.Tensor:
        return self.decoded[tensor] if tensor in self.decoded else decode(tensor).to(self.device)

    def normalise(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if norm is None:
            return x
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * self.upload(norm.weight)
