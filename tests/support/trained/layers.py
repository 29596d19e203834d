"""Parts that the target and the drafters share. Parameters carry their GGUF names."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 64
FEED_FORWARD_WIDTH = 128
HEADS = 4
KEY_VALUE_HEADS = 2
HEAD_SIZE = 32
ROPE_BASE = 1e4
EPSILON = 1e-6


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):
    def __init__(self, size: int = WIDTH):
        super().__init__()
        # Far from 1, so that skipping a norm's weight, or using another's, changes the logits.
        self.weight = nn.Parameter(0.6 + 0.8 * torch.rand(size))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.ffn_gate = linear(WIDTH, FEED_FORWARD_WIDTH)
        self.ffn_up = linear(WIDTH, FEED_FORWARD_WIDTH)
        self.ffn_down = linear(FEED_FORWARD_WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.ffn_down(functional.silu(self.ffn_gate(x)) * self.ffn_up(x))


def split_heads(x: Tensor, size: int = HEAD_SIZE) -> Tensor:
    """[batch, rows, heads * size] -> [batch, heads, rows, size]"""
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rotate(x: Tensor, positions: Tensor, dimensions: int) -> Tensor:
    """RoPE on the first `dimensions` of x [batch, heads, rows, size]. Positions are [batch or 1, rows]."""
    half = dimensions // 2
    angles = positions[:, None, :, None] * ROPE_BASE ** (-torch.arange(half, dtype=x.dtype) / half)
    first, second, rest = x.split([half, half, x.shape[-1] - dimensions], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], -1)
