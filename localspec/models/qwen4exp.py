"""qwen4exp (Flash-Next): qwen35moe's blocks between hyper-connections, with sparse attention and n-gram embeddings."""

from functools import partial

import numpy as np

from localspec.models.blocks import Block, Experts
from localspec.models.decoder import Decoder, Layer, Tap
from localspec.models.hybrid import DeltaNet, gated_attention, recurrent_layers, trunk_depth
from localspec.models.hyper_connections import HyperConnection, stream_count
from localspec.models.mtp import MtpHead
from localspec.models.ngram_table import NgramTable
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import HEAD_PART, MAX_DECODE_ROWS, MAX_INDEX_QUERY, MAX_TAPS, Ring, Tensor
from localspec.program.recorder import Recorder

_BLOCK_SIZES = (2, 4, 8, 16, 32)


class SparseAttention:
    """An indexer picks the blocks of positions that each row attends to. Without a block size, it attends to all."""

    def __init__(self, weights: Weights, index: int, layout: CacheLayout) -> None:
        self.attention = gated_attention(weights, f"blk.{index}", layout, normed=False)
        heads, size, top_k = (weights.size(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k"))
        stem, width, pairs = (
            f"blk.{index}.indexer",
            weights.size("embedding_length"),
            len(self.attention.rotary.frequencies),
        )
        self.inputs = [
            weights.matrix(f"{stem}.q_proj", heads * size, width),
            weights.matrix(f"{stem}.k_proj", size, width),
        ]
        self.q_norm, self.k_norm = weights.norm(f"{stem}.q_norm", size), weights.norm(f"{stem}.k_norm", size)
        self.index = None
        if block_size := weights.count("attention.compress_ratios", layer=index):
            fits = 2 * pairs <= size <= HEAD_PART >= self.attention.cache.head_size and heads * size <= MAX_INDEX_QUERY
            if size % 16 or not fits or block_size not in _BLOCK_SIZES or top_k % block_size:
                raise weights.refusal(
                    f"has an indexer of {heads} heads of size {size}, which picks {top_k} positions in blocks of "
                    f"{block_size}. localspec has no kernel for that"
                )
            self.index = layout.add_index(heads, size, pairs, block_size)
            self.budget = min(top_k // block_size, layout.positions // block_size)

    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor:
        selection = (
            p.select_blocks(self._write_index(p, x), self.index, self.q_norm, self.budget) if self.index else None
        )
        return p.project(
            self.attention.mix(p, x, None, selection), self.attention.output, add_to=x if residual else None
        )

    def write_kv_only(self, p: Recorder, x: Tensor) -> None:
        if self.index:
            self._write_index(p, x)
        self.attention.write_kv_only(p, x, None)

    def _write_index(self, p: Recorder, x: Tensor) -> Tensor:
        assert self.index
        angles = self.attention.rotary.record(p).angles
        rows = p.concat(p.project(x, self.inputs, precise=True), None, angles, None)
        p.write_index(rows, self.index, self.k_norm)
        return rows


class NgramBlock:
    """Adds a token's n-gram embedding to each stream as far as it matches it, and a convolution of the recent ones."""

    def __init__(self, weights: Weights, block: str, table: NgramTable, layout: CacheLayout) -> None:
        self.table, self.streams, width = table, stream_count(weights), weights.size("embedding_length")
        wide, taps = self.streams * width, weights.size("ple.conv_kernel", most=MAX_TAPS)
        self.key = weights.matrix(f"{block}.ple_key", wide, table.ring.width)
        self.value = weights.matrix(f"{block}.ple_value", width, table.ring.width)
        self.norms = [
            weights.stream_norm(f"{block}.ple_norm_{name}", self.streams, width) for name in ("query", "key", "conv")
        ]
        self.convolution = np.ascontiguousarray(weights.vector(f"{block}.ple_conv1d.weight", wide, taps).T[::-1])
        self.recent = layout.add_history("n-gram values", wide, max(1, (taps - 1) * table.longest))

    def __call__(self, p: Recorder, x: Tensor) -> Tensor:
        embeddings, (query_norm, key_norm, conv_norm) = p.load_hidden(self.table.ring), self.norms
        normalize = partial(p.normalize, streams=self.streams)
        keys = normalize(p.project(embeddings, self.key), key_norm)
        values = p.gate_streams(p.project(embeddings, self.value), normalize(x, query_norm), keys)
        total = p.normalize(values, None, add_to=x)
        return p.dilated_conv(normalize(values, conv_norm), self.convolution, self.table.longest, self.recent, total)


def _connected(weights: Weights, block: str, mixer: Block) -> tuple[HyperConnection, HyperConnection]:
    experts = Experts(weights, block, None, shared=True)
    return HyperConnection(weights, f"{block}.hc_attn", mixer), HyperConnection(weights, f"{block}.hc_ffn", experts)


class Qwen4Exp(Decoder):
    def __init__(self, weights: Weights, layout: CacheLayout) -> None:
        self.streams, with_ngrams = stream_count(weights), weights.metadata.integers(weights.key("ple.layers"), [])
        layers: list[Layer] = []
        for index, recurrent in enumerate(recurrent_layers(weights)):
            block = f"blk.{index}"
            if recurrent:
                mixer: Block = DeltaNet(weights, block, layout, normed=False, sigmoid_gate=True)
            else:
                mixer = SparseAttention(weights, index, layout)
            layers.append(_connected(weights, block, mixer))
            if with_ngrams == [index]:
                self.ngrams = NgramTable(weights, max(layout.prefill_rows, MAX_DECODE_ROWS), layout.slots)
                layers[-1] = (NgramBlock(weights, block, self.ngrams, layout), *layers[-1])
        if with_ngrams and not self.ngrams:
            raise weights.refusal(f"has n-gram embeddings in the layers {with_ngrams[:16]}, and not in one of its own")
        self.final = HyperConnection(weights, "output_hc")
        super().__init__(weights, layers, normed=False)

    def _input(self, p: Recorder, x: Tensor) -> Tensor:
        return p.add_to_streams(x, self.streams)

    def _tapped(self, p: Recorder, x: Tensor, layer: int) -> Tensor:
        """DFlash reads the streams' mean, and the MTP head all of them after the last layer."""
        return p.mix_streams(x, self.streams) if layer < len(self.layers) else x

    def _output(self, p: Recorder, x: Tensor) -> Tensor:
        return self.final.mix(p, x)[0]


class Qwen4ExpMtpHead(MtpHead):
    """It merges the token with each stream by itself."""

    def __init__(self, weights: Weights, target: Decoder, layout: CacheLayout) -> None:
        super().__init__(weights, target)
        self.streams, self._depth = stream_count(weights), len(target.layers)
        if not isinstance(target, Qwen4Exp) or target.streams != self.streams:
            raise weights.refusal(f"is the MTP head of another model, with {self.streams} residual streams")
        self.tapped_width = self.streams * target.width
        self.state_norm = weights.stream_norm(f"{self.block}.nextn.hnorm", self.streams, target.width)
        self.attention = SparseAttention(weights, trunk_depth(weights), layout)
        self.blocks = _connected(weights, self.block, self.attention)
        self.final = HyperConnection(weights, f"{self.block}.nextn.hc_head")

    def taps(self, states: Ring) -> list[Tap]:
        return [Tap(states, self._depth)]

    def read(self, p: Recorder, states: Ring) -> None:
        self.attention.write_kv_only(p, self.blocks[0].mix(p, self._input(p, states))[0])

    def draft_logits(self, p: Recorder, states: Ring) -> Tensor:
        x = self.blocks[1](p, self.blocks[0](p, self._input(p, states)))
        p.save_hidden(x, states)
        return p.lm_head(self.final.mix(p, x)[0], self.head, None, last_row=True, draft_head=self.draft_head)

    def _input(self, p: Recorder, states: Ring) -> Tensor:
        token = p.embed(self.embedding)
        normed, merged = p.normalize(p.load_hidden(states, lag=1), self.state_norm, streams=self.streams), None
        for first in range(0, normed.width, token.width):
            stream = p.columns(normed, range(first, first + token.width))
            stream = p.project(p.concat(token, self.token_norm, stream, None), self.merge)
            merged = p.concat(merged, None, stream, None) if merged else stream
        assert merged
        return merged
