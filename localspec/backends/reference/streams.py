"""Hyper-connections: several residual streams, side by side in a row."""

import torch

from localspec.backends.reference.frame import Frame
from localspec.program import ops


def mix_streams(op: ops.MixStreams, frame: Frame) -> None:
    x = frame.tensors[op.x] if op.gates is None else frame.tensors[op.x] * frame.tensors[op.gates].sigmoid()
    frame.tensors[op.out] = torch.unflatten(x, -1, (op.streams, -1)).mean(1)


def add_to_streams(op: ops.AddToStreams, frame: Frame) -> None:
    x = frame.tensors[op.x][:, None].expand(-1, op.streams, -1)
    if op.gates:
        x = 2 * frame.tensors[op.gates][:, -op.streams :, None].sigmoid() * x
    frame.tensors[op.out] = x.flatten(1) if op.add_to is None else frame.tensors[op.add_to] + x.flatten(1)


def gate_streams(op: ops.GateStreams, frame: Frame) -> None:
    products = torch.unflatten(frame.tensors[op.queries] * frame.tensors[op.keys], -1, (op.streams, -1))
    scores = products.sum(-1, keepdim=True) * op.width**-0.5
    gates = (scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid()
    frame.tensors[op.out] = (gates * frame.tensors[op.x][:, None]).flatten(1)
