"""Matmuls with their norms and epilogues."""

import torch
from torch.nn import functional

from localspec.backends.reference.frame import Frame
from localspec.program import ops
from localspec.program.operands import Matrix


def project(op: ops.Project, frame: Frame) -> None:
    x = frame.tensors[op.x]
    x = frame.normalise(x[-1:] if op.last_row else x, op.norm)
    out = torch.cat([_multiply(matrix, x, frame) for matrix in op.segments], dim=-1)
    frame.tensors[op.out] = out if op.add_to is None else out + frame.tensors[op.add_to]


def swiglu(op: ops.Swiglu, frame: Frame) -> None:
    x = frame.normalise(frame.tensors[op.x], op.norm)
    frame.tensors[op.out] = functional.silu(_multiply(op.gate, x, frame)) * _multiply(op.up, x, frame)


def _multiply(matrix: Matrix, x: torch.Tensor, frame: Frame) -> torch.Tensor:
    out = x @ frame.weight(matrix.weight).T
    return out if matrix.bias is None else out + frame.upload(matrix.bias)
