"""The MTP head of a hybrid: one more layer, which predicts a token from the one before and the state that gave it."""

from abc import ABC, abstractmethod

from localspec.models.decoder import Decoder, Tap
from localspec.models.hybrid import attention_layer, trunk_depth
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.draft_head import draft_head_of
from localspec.program.operands import Ring, Tensor
from localspec.program.recorder import Recorder


def has_mtp_head(weights: Weights) -> bool:
    return bool(weights.count("nextn_predict_layers")) and f"blk.{trunk_depth(weights)}.nextn.eh_proj.weight" in weights


class MtpHead(ABC):
    """A ring of `states` holds the target's output at each real position, and this head's own at each drafted one."""

    tapped_width: int

    def __init__(self, weights: Weights, target: Decoder) -> None:
        self.block, width, vocabulary = f"blk.{trunk_depth(weights)}", target.width, target.vocabulary
        if (weights.architecture, weights.size("embedding_length")) != (target.architecture, width):
            raise weights.refusal(f"is the MTP head of another model than this {target.architecture} of width {width}")
        own = f"{self.block}.nextn"
        self.token_norm = weights.norm(f"{own}.enorm", width)
        self.merge = weights.matrix(f"{own}.eh_proj", width, 2 * width)
        self.embedding, self.head = target.embedding, target.head
        if f"{own}.embed_tokens.weight" in weights:
            self.embedding = weights.table(f"{own}.embed_tokens", vocabulary, width)
        if f"{own}.shared_head_head.weight" in weights:
            self.head = weights.matrix(f"{own}.shared_head_head", vocabulary, width)
        self.draft_head = target.draft_head if self.head is target.head else draft_head_of(self.head)

    @abstractmethod
    def taps(self, states: Ring) -> list[Tap]: ...

    @abstractmethod
    def read(self, p: Recorder, states: Ring) -> None:
        """Caches real positions."""

    @abstractmethod
    def draft_logits(self, p: Recorder, states: Ring) -> Tensor: ...


class HybridMtpHead(MtpHead):
    def __init__(self, weights: Weights, target: Decoder, layout: CacheLayout) -> None:
        super().__init__(weights, target)
        own, self.tapped_width, self.norm = f"{self.block}.nextn", target.width, target.norm
        self.state_norm = weights.norm(f"{own}.hnorm", target.width)
        self.attention, self.feed_forward = attention_layer(weights, self.block, layout)
        if f"{own}.shared_head_norm.weight" in weights:
            self.norm = weights.norm(f"{own}.shared_head_norm", target.width)

    def taps(self, states: Ring) -> list[Tap]:
        return [Tap(states)]

    def read(self, p: Recorder, states: Ring) -> None:
        self.attention.write_kv_only(p, self._input(p, states), self.attention.norm)

    def draft_logits(self, p: Recorder, states: Ring) -> Tensor:
        x = self.feed_forward(p, self.attention(p, self._input(p, states)))
        p.save_hidden(x, states, norm=self.norm)
        return p.lm_head(x, self.head, self.norm, last_row=True, draft_head=self.draft_head)

    def _input(self, p: Recorder, states: Ring) -> Tensor:
        both = p.concat(p.embed(self.embedding), self.token_norm, p.load_hidden(states, lag=1), self.state_norm)
        return p.merge(both, self.merge)
