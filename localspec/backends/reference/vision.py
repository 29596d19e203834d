"""What only a vision tower needs, and the op that gives its output to the language model."""

import torch
from torch.nn import functional

from localspec.backends.reference.frame import Frame
from localspec.program import ops


def layer_norm(op: ops.LayerNorm, frame: Frame) -> None:
    weight, bias = frame.upload(op.weight), frame.upload(op.bias)
    frame.tensors[op.out] = functional.layer_norm(frame.tensors[op.x], (op.width,), weight, bias, op.epsilon)


def pad_heads(op: ops.PadHeads, frame: Frame) -> None:
    heads = frame.tensors[op.x].reshape(-1, op.heads, op.size)
    frame.tensors[op.out] = functional.pad(heads, (0, op.out_size - op.size)).flatten(1)


def add_positions(op: ops.AddPositions, frame: Frame) -> None:
    distances = frame.tensors[op.points][..., None] - torch.arange(op.side, device=frame.device)
    down, across = (1 - distances.abs()).relu().unbind(1)  # each entry's weight, along each axis
    weights = (down[:, :, None] * across[:, None, :]).flatten(1)
    frame.tensors[op.out] = frame.tensors[op.x] + weights @ frame.upload(op.table).flatten(0, 1)


def embed_images(op: ops.EmbedImages, frame: Frame) -> None:
    in_image = frame.upload(frame.span.rope_positions()[:, 1:2] >= 0)
    frame.tensors[op.out] = torch.where(in_image, frame.load_hidden(op.ring, frame.positions), frame.tensors[op.x])
