"""Tiny DFlash and DFlash2 drafters. They borrow the target's embedding table and output matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import (
    HEAD_SIZE,
    HEADS,
    KEY_VALUE_HEADS,
    WIDTH,
    FeedForward,
    Norm,
    join_heads,
    linear,
    rotate,
    split_heads,
)
from .vocabulary import MASK_TOKEN, VOCABULARY_SIZE

BLOCK_SIZE = 8
SLIDING_WINDOW = 32
CONVOLUTION_TAPS = 2
CONVOLUTION_GROUP_SIZE = 16
SELECTOR_RANK = 32
SELECTOR_TOP_K = 7  # llama.cpp packs top_k * (top_k + 1) numbers into one row of the model's width


@dataclass(frozen=True)
class Layout:
    version: int
    target_layers: tuple[int, ...]  # features are the inputs of these layers
    windowed: tuple[bool, ...]  # one for each of the drafter's layers


DFLASH1 = Layout(version=1, target_layers=(2, 3), windowed=(True, False))
DFLASH2 = Layout(version=2, target_layers=(1, 2, 3), windowed=(True, True))


class BlockAttention(nn.Module):
    def __init__(self, windowed: bool):
        super().__init__()
        self.windowed = windowed
        self.attn_q = linear(WIDTH, HEADS * HEAD_SIZE)
        self.attn_k = linear(WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
        self.attn_v = linear(WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
        self.attn_q_norm = Norm(HEAD_SIZE)
        self.attn_k_norm = Norm(HEAD_SIZE)
        self.attn_output = linear(HEADS * HEAD_SIZE, WIDTH)

    def forward(self, x: Tensor, context: Tensor, anchor_positions: Tensor) -> Tensor:
        """x is [batch, blocks, slots, width]. A block sees all of itself, and the context before its anchor."""
        batch, blocks, slots, _ = x.shape
        rows = x.flatten(1, 2)
        row_positions = (anchor_positions[..., None] + torch.arange(slots)).flatten(1)
        context_positions = torch.arange(context.shape[1]).expand(batch, -1)
        sources = torch.cat([context, rows], 1)
        source_positions = torch.cat([context_positions, row_positions], 1)

        block_of_row = torch.arange(blocks).repeat_interleave(slots)
        before_anchor = context_positions[:, None] < anchor_positions[:, block_of_row, None]
        same_block = (block_of_row[:, None] == block_of_row).expand(batch, -1, -1)
        visible = torch.cat([before_anchor, same_block], -1)  # [batch, rows, sources]
        if self.windowed:
            visible &= row_positions[..., None] - SLIDING_WINDOW < source_positions[:, None]

        queries = rotate(self.attn_q_norm(split_heads(self.attn_q(rows))), row_positions, HEAD_SIZE)
        keys = rotate(self.attn_k_norm(split_heads(self.attn_k(sources))), source_positions, HEAD_SIZE)
        values = split_heads(self.attn_v(sources))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible[:, None], enable_gqa=True)
        return self.attn_output(join_heads(mixed)).view_as(x)


class ConvolutionPair(nn.Module):
    """DFlash2's convolutions over a block's slots, one before a sublayer and one after it."""

    def __init__(self):
        super().__init__()
        base = 0.2 * torch.randn(2, CONVOLUTION_TAPS, WIDTH)  # [side, tap, channel]
        base[:, 0] += 1
        self.base = nn.Parameter(base)
        self.proj = linear(WIDTH, 2 * CONVOLUTION_TAPS * WIDTH // CONVOLUTION_GROUP_SIZE)
        nn.init.normal_(self.proj.weight, std=0.02)

    def forward(self, sublayer, x: Tensor) -> Tensor:
        groups = self.proj(x).unflatten(-1, (2, CONVOLUTION_TAPS, -1))
        before, after = (self.base + groups.repeat_interleave(CONVOLUTION_GROUP_SIZE, -1)).unbind(-3)
        return self._convolve(after, sublayer(self._convolve(before, x)))

    @staticmethod
    def _convolve(coefficients: Tensor, x: Tensor) -> Tensor:
        """Tap t reads the slot t earlier, and zeros before the anchor. Coefficients are [..., slots, tap, width]."""
        slots = x.shape[-2]
        return sum(
            tap * functional.pad(x, (0, 0, delay, 0))[..., :slots, :]
            for delay, tap in enumerate(coefficients.unbind(-2))
        )


def _without_convolutions(sublayer, x: Tensor) -> Tensor:
    return sublayer(x)


class DraftLayer(nn.Module):
    def __init__(self, windowed: bool, convolutions: bool):
        super().__init__()
        self.attn_norm = Norm()
        self.attn_conv = ConvolutionPair() if convolutions else _without_convolutions
        self.mixer = BlockAttention(windowed)
        self.ffn_norm = Norm()
        self.ffn_conv = ConvolutionPair() if convolutions else _without_convolutions
        self.feed_forward = FeedForward()

    def forward(self, x: Tensor, context: Tensor, anchor_positions: Tensor) -> Tensor:
        x = x + self.attn_conv(lambda normed: self.mixer(normed, context, anchor_positions), self.attn_norm(x))
        return x + self.ffn_conv(self.feed_forward, self.ffn_norm(x))


class Selector(nn.Module):
    def __init__(self):
        super().__init__()
        self.predecessor = nn.Embedding(VOCABULARY_SIZE, SELECTOR_RANK)
        self.successor = linear(SELECTOR_RANK, VOCABULARY_SIZE)
        self.hidden = linear(WIDTH, SELECTOR_RANK)

    def forward(self, previous: Tensor, hidden: Tensor) -> Tensor:
        """What is added to each token's logit [..., vocabulary], given the token picked for the slot before."""
        return self.successor(self.predecessor(previous) * self.hidden(hidden))

    def walk(self, anchor: int, hidden: Tensor, logits: Tensor) -> list[int]:
        picks = [anchor]
        for slot_hidden, slot_logits in zip(hidden, logits, strict=True):
            candidates = slot_logits.topk(SELECTOR_TOP_K).indices
            scores = slot_logits + self(torch.tensor(picks[-1]), slot_hidden)
            picks.append(int(candidates[scores[candidates].argmax()]))
        return picks[1:]


class DFlash(nn.Module):
    def __init__(self, layout: Layout):
        super().__init__()
        self.layout = layout
        self.fc = linear(len(layout.target_layers) * WIDTH, WIDTH)
        self.enc = nn.ModuleDict({"output_norm": Norm()})
        self.blk = nn.ModuleList(DraftLayer(windowed, layout.version == 2) for windowed in layout.windowed)
        self.output_norm = Norm()
        self.selector = Selector() if layout.version == 2 else None

    def forward(self, embeddings: Tensor, layer_inputs: Tensor, anchor_positions: Tensor) -> Tensor:
        """Embedded blocks [batch, blocks, slots, width] -> the states of all slots but the anchor's."""
        context = self.enc.output_norm(self.fc(layer_inputs[:, :, list(self.layout.target_layers)].flatten(2)))
        x = embeddings
        for layer in self.blk:
            x = layer(x, context, anchor_positions)
        return self.output_norm(x[:, :, 1:])


def masked_blocks(anchors: Tensor, drafts: int) -> Tensor:
    """[batch, blocks] -> [batch, blocks, 1 + drafts]"""
    return functional.pad(anchors[..., None], (0, drafts), value=MASK_TOKEN)
