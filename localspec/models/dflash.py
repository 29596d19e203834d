"""DFlash and DFlash2: a few layers that fill in a whole block of masked tokens at once, from the target's features."""

from collections.abc import Callable

from localspec.models.blocks import Attention, FeedForward, Sizes
from localspec.models.decoder import Decoder, Tap
from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.draft_head import draft_head_of
from localspec.program.operands import (
    MAX_SELECTOR_CANDIDATES,
    MAX_SELECTOR_RANK,
    MAX_TAPS,
    Ring,
    RMSNorm,
    Selector,
    Tensor,
)
from localspec.program.recorder import Recorder

_OTHER_DRAFTERS = {"markov_w1.weight": "is a DSpark drafter", "d2t": "has a vocabulary of its own"}
_OTHER_ARITHMETIC = (
    *("embedding_scale", "logit_scale", "final_logit_softcapping", "attention.scale", "attention.value_scale"),
    *("hidden_activation", "decoder_arch", "hyper_connection."),
)


class Convolutions:
    """DFlash2's pair of convolutions along the block, before and after a sublayer."""

    def __init__(self, weights: Weights, stem: str, norm: RMSNorm) -> None:
        width, taps = len(norm.weight), weights.size("conv_kernel_size", most=MAX_TAPS)
        self.norm, self.group_size = norm, weights.size("conv_group_size")
        if width % self.group_size:
            raise weights.refusal(f"has groups of {self.group_size} in a width of {width}, which is impossible")
        self.base = weights.vector(f"{stem}_conv_base", 2, taps, width)
        self.adjust = weights.matrix(f"{stem}_conv_proj", 2 * taps * width // self.group_size, width)

    def around(self, p: Recorder, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        adjustments = p.project(x, self.adjust, norm=self.norm)
        y = sublayer(p.convolve(x, self.base[0], adjustments, 0, self.group_size, norm=self.norm))
        return p.convolve(y, self.base[1], adjustments, adjustments.width // 2, self.group_size, add_to=x)


class DraftLayer:
    def __init__(self, weights: Weights, block: str, layout: CacheLayout, window: int, *, convolved: bool) -> None:
        sizes, causal = Sizes.read(weights), weights.metadata.flag(weights.key("attention.causal"), False)
        cache, rotary = (
            layout.add_draft_layer(sizes.kv_heads, sizes.head_size, window),
            Rotary.read(weights, sizes.head_size),
        )
        self.attention = Attention(weights, block, sizes, cache, rotary, head_norms=True, causal=causal, window=window)
        norm = weights.norm(f"{block}.ffn_norm", sizes.width)
        self.feed_forward = FeedForward(weights, block, norm, weights.size("feed_forward_length"))
        norms = {"attn": self.attention.norm, "ffn": norm} if convolved else {}
        self.convolutions = [Convolutions(weights, f"{block}.{name}", each) for name, each in norms.items() if each]

    def __call__(self, p: Recorder, x: Tensor) -> Tensor:
        attention, dense = self.attention, self.feed_forward
        if not self.convolutions:
            return dense(p, attention(p, x))
        first, second = self.convolutions
        x = first.around(p, x, lambda u: p.project(attention.mix(p, u, None), attention.output))
        return second.around(p, x, lambda u: p.project(dense.hidden(p, u, None), dense.down))


class DFlash:
    def __init__(self, weights: Weights, target: Decoder, layout: CacheLayout) -> None:
        _refuse_variants(weights)
        sizes, vocabulary = Sizes.read(weights), target.vocabulary
        taps = weights.metadata.integers(weights.key("target_layers"))
        if sizes.width != target.width or not (taps and all(0 <= tap < len(target.layers) for tap in taps)):
            raise weights.refusal(
                f"reads layers {taps[:16]} of a model of width {sizes.width}, "
                f"but this one has {len(target.layers)} layers of width {target.width}"
            )
        second_version = "selector_hidden.weight" in weights
        self.block_size = weights.size("block_size", None if second_version else 16)
        self.mask_token = weights.metadata.integer("tokenizer.ggml.mask_token_id")
        if not 0 <= self.mask_token < vocabulary or self.block_size < 2:
            raise weights.refusal(
                f"fills blocks of {self.block_size} with token {self.mask_token}, which is impossible"
            )
        self.merge = weights.matrix("fc", sizes.width, len(taps) * sizes.width)
        self.feature_norm = weights.norm("enc.output_norm", sizes.width)
        depth, window = weights.size("block_count"), weights.count("attention.sliding_window")
        windowed = weights.pattern("attention.sliding_window_pattern", depth)
        self.layers = [
            DraftLayer(weights, f"blk.{i}", layout, window * (not windowed or windowed[i]), convolved=second_version)
            for i in range(depth)
        ]
        self.norm = weights.norm("output_norm", sizes.width)
        self.embedding, self.head = target.embedding, target.head
        if "token_embd.weight" in weights:
            self.embedding = weights.table("token_embd", vocabulary, sizes.width)
        if "output.weight" in weights:
            self.head = weights.matrix("output", vocabulary, sizes.width)
        self.draft_head = target.draft_head if self.head is target.head else draft_head_of(self.head)
        self.selector = _SelectorWeights(weights, vocabulary, sizes.width) if second_version else None
        self._tapped, self.tapped_width = taps, len(taps) * sizes.width

    def taps(self, features: Ring) -> list[Tap]:
        width = self.tapped_width // len(self._tapped)
        return [Tap(features, layer, place * width) for place, layer in enumerate(self._tapped)]

    def read(self, p: Recorder, features: Ring) -> None:
        """Caches real positions."""
        merged = p.merge(p.load_hidden(features), self.merge)
        for layer in self.layers:
            layer.attention.write_kv_only(p, merged, self.feature_norm)

    def block_logits(self, p: Recorder) -> tuple[Tensor, Selector | None]:
        """Row 0 is the anchor, and each later row predicts its own token."""
        x = p.embed(self.embedding, filler=self.mask_token)
        for layer in self.layers:
            x = layer(p, x)
        logits = p.lm_head(x, self.head, self.norm, draft_head=self.draft_head)
        return logits, self.selector(p, x, self.norm) if self.selector else None


class _SelectorWeights:
    def __init__(self, weights: Weights, vocabulary: int, width: int) -> None:
        rank = weights.size("selector_rank", most=MAX_SELECTOR_RANK)
        self.candidates = weights.size("selector_top_k", most=MAX_SELECTOR_CANDIDATES)
        self.hidden = weights.matrix("selector_hidden", rank, width)
        self.predecessors = weights.table("selector_predecessor", vocabulary, rank)
        self.successors = weights.table("selector_successor", vocabulary, rank)

    def __call__(self, p: Recorder, x: Tensor, norm: RMSNorm) -> Selector:
        return Selector(p.project(x, self.hidden, norm=norm), self.predecessors, self.successors, self.candidates)


def _refuse_variants(weights: Weights) -> None:
    for tensor, feature in _OTHER_DRAFTERS.items():
        if tensor in weights:
            raise weights.refusal(f"{feature} ({tensor}), which localspec does not implement")
    weights.refuse_keys(["lilicorr.", weights.key("lilicorr.")], "is a LiLiCorr drafter")
    weights.refuse_keys([weights.key(name) for name in _OTHER_ARITHMETIC], "is a variant of DFlash")
    head_size = Sizes.read(weights).head_size
    if weights.size("rope.dimension_count", head_size) != head_size:
        raise weights.refusal(
            "turns only part of each head (rope.dimension_count), which is not implemented for DFlash"
        )
