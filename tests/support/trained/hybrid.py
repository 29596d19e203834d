"""A tiny `qwen35` model and its MTP head. Every call evaluates whole sequences from position 0."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import (
    EPSILON,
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
from .vocabulary import VOCABULARY_SIZE

LAYER_COUNT = 4
FULL_ATTENTION_INTERVAL = 2
ROPE_DIMENSIONS = 16
DELTA_KEY_HEADS = 2
DELTA_VALUE_HEADS = 4
CONVOLUTION_TAPS = 4


class GatedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_q = linear(WIDTH, HEADS * 2 * HEAD_SIZE)  # for each head, its query and then its gate
        self.attn_k = linear(WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
        self.attn_v = linear(WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
        self.attn_q_norm = Norm(HEAD_SIZE)
        self.attn_k_norm = Norm(HEAD_SIZE)
        self.attn_output = linear(HEADS * HEAD_SIZE, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1])[None]
        queries, gates = split_heads(self.attn_q(x), 2 * HEAD_SIZE).chunk(2, -1)
        queries = rotate(self.attn_q_norm(queries), positions, ROPE_DIMENSIONS)
        keys = rotate(self.attn_k_norm(split_heads(self.attn_k(x))), positions, ROPE_DIMENSIONS)
        values = split_heads(self.attn_v(x))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return self.attn_output(join_heads(mixed * gates.sigmoid()))


def delta_rule(queries: Tensor, keys: Tensor, values: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """The outputs of  S <- e^g S;  d = beta (v - S'k);  S <- S + k d';  o = S'q,  for all positions at once.

    With D[t,s] the decay from position s to t, the state after t is the sum over s <= t of D[t,s] k_s d_s'. Putting
    that into d's definition leaves a triangular system, which trains far faster than a loop over positions.
    Vectors are [batch, heads, rows, size]; beta and log_decay are [batch, heads, rows, 1].
    """
    total = log_decay.cumsum(2)
    decay = (total - total.mT).tril().exp().tril()  # the inner tril keeps exp from overflowing
    overlap = (beta * keys) @ keys.mT * decay  # the solver reads only what is below the diagonal
    deltas = torch.linalg.solve_triangular(overlap, beta * values, upper=False, unitriangular=True)
    return (queries @ keys.mT * decay) @ deltas


class GatedDeltaNet(nn.Module):
    def __init__(self):
        super().__init__()
        key_width, value_width = DELTA_KEY_HEADS * HEAD_SIZE, DELTA_VALUE_HEADS * HEAD_SIZE
        self.widths = [key_width, key_width, value_width]
        channels = sum(self.widths)
        self.attn_qkv = linear(WIDTH, channels)
        self.attn_gate = linear(WIDTH, value_width)
        self.ssm_conv1d = nn.ParameterDict({"weight": torch.rand(channels, CONVOLUTION_TAPS) - 0.5})
        self.ssm_alpha = linear(WIDTH, DELTA_VALUE_HEADS)
        self.ssm_beta = linear(WIDTH, DELTA_VALUE_HEADS)
        self.ssm_dt = nn.ParameterDict({"bias": torch.linspace(-3, -1, DELTA_VALUE_HEADS)})
        # The one parameter that is never trained: it must stay negative, and ssm_dt can do its work.
        self.register_buffer("ssm_a", -torch.linspace(0.4, 1.3, DELTA_VALUE_HEADS))
        self.ssm_norm = Norm(HEAD_SIZE)
        self.ssm_out = linear(value_width, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(self.attn_qkv(x), (0, 0, CONVOLUTION_TAPS - 1, 0))
        taps = self.ssm_conv1d["weight"].T.contiguous()
        convolved = sum(tap * padded[:, start : start + x.shape[1]] for start, tap in enumerate(taps))
        queries, keys, values = map(split_heads, functional.silu(convolved).split(self.widths, -1))
        queries, keys = map(self._unit_vector_for_each_value_head, (queries, keys))
        beta = self.ssm_beta(x).sigmoid()
        log_decay = self.ssm_a * functional.softplus(self.ssm_alpha(x) + self.ssm_dt["bias"])
        mixed = delta_rule(queries / HEAD_SIZE**0.5, keys, values, split_heads(beta, 1), split_heads(log_decay, 1))
        return self.ssm_out(join_heads(self.ssm_norm(mixed)) * functional.silu(self.attn_gate(x)))

    @staticmethod
    def _unit_vector_for_each_value_head(x: Tensor) -> Tensor:
        unit = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPSILON)
        return unit.repeat(1, DELTA_VALUE_HEADS // DELTA_KEY_HEADS, 1, 1)  # value head j reads key head j mod Hk


class Layer(nn.Module):
    def __init__(self, mixer: nn.Module):
        super().__init__()
        self.attn_norm = Norm()
        self.mixer = mixer
        self.post_attention_norm = Norm()
        self.feed_forward = FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(self.attn_norm(x))
        return x + self.feed_forward(self.post_attention_norm(x))


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embd = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        nn.init.normal_(self.token_embd.weight, std=0.5)
        self.blk = nn.ModuleList(
            Layer(GatedDeltaNet() if (index + 1) % FULL_ATTENTION_INTERVAL else GatedAttention())
            for index in range(LAYER_COUNT)
        )
        self.output_norm = Norm()
        self.output = linear(WIDTH, VOCABULARY_SIZE)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The state after output_norm [batch, rows, width], and each layer's input [batch, rows, layers, width]."""
        x = self.token_embd(tokens)
        layer_inputs = []
        for layer in self.blk:
            layer_inputs.append(x)
            x = layer(x)
        return self.output_norm(x), torch.stack(layer_inputs, 2)


class MtpHead(Layer):
    def __init__(self):
        super().__init__(GatedAttention())
        self.nextn = nn.ModuleDict(
            {"enorm": Norm(), "hnorm": Norm(), "eh_proj": linear(2 * WIDTH, WIDTH), "shared_head_norm": Norm()}
        )

    def forward(self, embeddings: Tensor, earlier_hidden: Tensor) -> Tensor:
        """Row p pairs token p with the hidden state of position p - 1. Its result predicts token p + 1."""
        joined = torch.cat([self.nextn.enorm(embeddings), self.nextn.hnorm(earlier_hidden)], -1)
        return self.nextn.shared_head_norm(super().forward(self.nextn.eh_proj(joined)))


def one_row_later(hidden: Tensor) -> Tensor:
    """[batch, rows, width] -> [batch, 1 + rows, width]: position 0 has no earlier state, and gets zeros."""
    return functional.pad(hidden, (0, 0, 1, 0))
