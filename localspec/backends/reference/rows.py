"""Embedding lookup, hidden-state rings, concat, norms, unary functions, and the short convolutions along rows."""

import numpy as np
import torch
from torch.nn import functional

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


def normalize(op: ops.Normalize, frame: Frame) -> None:
    x = frame.tensors[op.x]
    if op.norm:
        streams = torch.unflatten(x, -1, (op.streams, -1))
        x = (streams * torch.rsqrt(streams.square().mean(-1, keepdim=True) + op.norm.epsilon)).flatten(1)
        x = x * frame.upload(op.norm.weight)
    frame.tensors[op.out] = op.scale * (x if op.add_to is None else frame.tensors[op.add_to] + x)


def unary(op: ops.Unary, frame: Frame) -> None:
    x = frame.tensors[op.x][:, op.first_column :][:, : op.out_width]
    match op.function:
        case ops.Function.SILU:
            x = functional.silu(x)
        case ops.Function.SOFTCAP:
            x = op.cap * torch.tanh(x / op.cap)
        case ops.Function.GELU:
            x = functional.gelu(x, approximate="tanh")
        case ops.Function.GELU_ERF:
            x = functional.gelu(x)
    frame.tensors[op.out] = x


def dilated_conv(op: ops.DilatedConv, frame: Frame) -> None:
    x, reach, start = frame.tensors[op.x], (op.taps - 1) * op.dilation, frame.span.position
    rows = torch.cat([frame.load_hidden(op.recent, np.arange(start - reach, start)), x])
    taps = [each * rows[reach - tap * op.dilation :][: len(x)] for tap, each in enumerate(frame.upload(op.weights))]
    frame.tensors[op.out] = frame.tensors[op.add_to] + functional.silu(torch.stack(taps).sum(0))


def convolve(op: ops.Convolve, frame: Frame) -> None:
    x = frame.rms_norm(frame.tensors[op.x], op.norm)
    groups = frame.tensors[op.adjustments][:, op.first_adjustment :][:, : op.taps * op.width // op.group_size]
    weights = frame.upload(op.base) + groups.repeat_interleave(op.group_size, dim=-1).reshape(-1, op.taps, op.width)
    out = torch.zeros_like(x) if op.add_to is None else frame.tensors[op.add_to].clone()
    for tap in range(min(op.taps, len(x))):
        out[tap:] += weights[tap:, tap] * x[: len(x) - tap]
    frame.tensors[op.out] = out
