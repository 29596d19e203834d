"""What the reference ops see of one sequence's part of a pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from localspec.gguf.dequantize import decode_rows
from localspec.program.batch import Span
from localspec.program.operands import Buffer, Matrix, Ring, RMSNorm, Table, Tensor, WeightRows
from localspec.program.rotation import GROUP, ROUNDS, Rotation


def decode(source: WeightRows, expert: int) -> torch.Tensor:
    rows = replace(source.tensor, shape=(len(source.rows), source.inputs), data=source.stored(expert))
    return torch.from_numpy(decode_rows(rows))


@dataclass
class Frame:
    span: Span
    device: torch.device
    buffers: Mapping[Buffer, NDArray[Any]]  # its slot's part of each, and all the KV cache's pages
    decoded: Mapping[tuple[WeightRows, int], torch.Tensor]  # by expert
    tensors: dict[Tensor, torch.Tensor] = field(default_factory=dict)

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.arange(self.span.position, self.span.position + self.span.rows)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.array(array)).to(self.device)

    def multiply(self, matrix: Matrix, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        key = matrix.source, expert
        x = x if matrix.rotation is None else self._rotate(matrix.rotation, x)
        out = x @ (self.decoded[key] if key in self.decoded else decode(*key).to(self.device)).T
        if matrix.scales is not None:
            out = out * float(matrix.scales[expert])
        return out if matrix.bias is None else out + self.upload(np.atleast_2d(matrix.bias)[expert])

    def _rotate(self, rotation: Rotation, x: torch.Tensor) -> torch.Tensor:
        x = x * self.upload(rotation["scales"].ravel())
        for each in range(ROUNDS):
            columns = self.upload((rotation["pairs"][:, each] + GROUP * np.arange(len(rotation))[:, None]).ravel())
            i, j = columns.reshape(-1, 2).T
            cos, sin = self.upload(rotation["turns"][:, each]).reshape(-1, 2).T
            x[:, i], x[:, j] = x[:, i] * cos + x[:, j] * sin, x[:, j] * cos - x[:, i] * sin
        return x

    def look_up(self, table: Table, tokens: NDArray[Any]) -> torch.Tensor:
        known = tokens < table.entries
        return self.upload(decode_rows(table.tensor, np.where(known, tokens, 0)) * known[:, None]) * table.scale

    def load_hidden(self, ring: Ring, positions: NDArray[np.int64]) -> torch.Tensor:
        rows = self.buffers[ring.buffer].reshape(-1, ring.width)[positions % ring.rows]
        return self.upload(np.where(positions[:, None] >= 0, rows, np.float32(0)))

    def rms_norm(self, x: torch.Tensor, norm: RMSNorm | None) -> torch.Tensor:
        if norm is None:
            return x
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * self.upload(norm.weight)
