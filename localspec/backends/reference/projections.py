"""Matmuls, with RMSNorm before, and a residual or SwiGLU after."""

import torch

from localspec.backends.reference.frame import Frame
from localspec.program import ops


def project(op: ops.Project, frame: Frame) -> None:
    x = frame.tensors[op.x]
    x = frame.rms_norm(x[-1:] if op.last_row else x, op.norm)
    out = torch.cat([frame.multiply(matrix, x) for matrix in op.segments], dim=-1)
    frame.tensors[op.out] = out if op.add_to is None else out + frame.tensors[op.add_to]


def swiglu(op: ops.Swiglu, frame: Frame) -> None:
    frame.tensors[op.out] = _gated(op, frame.rms_norm(frame.tensors[op.x], op.norm), frame)


def experts(op: ops.Experts, frame: Frame) -> None:
    x, routes = frame.rms_norm(frame.tensors[op.x], op.norm), frame.tensors[op.routes]
    out = torch.zeros_like(x) if op.add_to is None else frame.tensors[op.add_to].clone()
    best, chosen = (each[:, : op.used] for each in routes[:, : op.experts].sort(descending=True, stable=True))
    weights = best.softmax(-1)
    for expert in sorted(set(chosen.flatten().tolist())):
        rows, ranks = torch.where(chosen == expert)
        out[rows] += weights[rows, ranks, None] * frame.multiply(op.down, _gated(op, x[rows], frame, expert), expert)
    frame.tensors[op.out] = out if op.shared is None else out + routes[:, -1:].sigmoid() * frame.tensors[op.shared]


def _gated(op: ops.Swiglu | ops.Experts, x: torch.Tensor, frame: Frame, expert: int = 0) -> torch.Tensor:
    form = op.activation
    gate = frame.multiply(op.gate, x, expert).clamp(max=form.limit)
    up = frame.multiply(op.up, x, expert).clamp(-form.limit, form.limit)
    return gate * (gate * (form.linear + form.cubic * gate * gate)).sigmoid() * (up + form.offset)
