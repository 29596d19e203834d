"""Embedding lookup, hidden-state rings, concat, and the short convolution along rows."""

import torch

from localspec.backends.reference.frame import Frame
from localspec.program import ops


def embed(op: ops.Embed, frame: Frame) -> None:
    tokens = frame.buffers[op.tokens][frame.positions]
    if op.filler >= 0:
        tokens[1:] = op.filler
    frame.tensors[op.out] = frame.look_up(op.table, tokens)


def save_hidden(op: ops.SaveHidden, frame: Frame) -> None:
    rows = frame.rms_norm(frame.tensors[op.x], op.norm).cpu().numpy()
    frame.buffers[op.ring.buffer][frame.positions % op.ring.rows, op.column : op.column + op.width] = rows


def load_hidden(op: ops.LoadHidden, frame: Frame) -> None:
    frame.tensors[op.out] = frame.load_hidden(op.ring, frame.positions - op.lag)


def concat(op: ops.Concat, frame: Frame) -> None:
    halves = [frame.rms_norm(frame.tensors[x], norm) for x, norm in ((op.x, op.norm), (op.second, op.second_norm))]
    frame.tensors[op.out] = torch.cat(halves, dim=-1)


def convolve(op: ops.Convolve, frame: Frame) -> None:
    x = frame.rms_norm(frame.tensors[op.x], op.norm)
    groups = frame.tensors[op.adjustments][:, op.first_adjustment :][:, : op.taps * op.width // op.group_size]
    weights = frame.upload(op.base) + groups.repeat_interleave(op.group_size, dim=-1).reshape(-1, op.taps, op.width)
    out = torch.zeros_like(x) if op.add_to is None else frame.tensors[op.add_to].clone()
    for tap in range(min(op.taps, len(x))):
        out[tap:] += weights[tap:, tap] * x[: len(x) - tap]
    frame.tensors[op.out] = out
