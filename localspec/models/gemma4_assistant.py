"""Gemma 4's assistant: a drafter of a few narrow layers, which attend to the target's KV cache and have none."""

from localspec.models.decoder import Decoder
from localspec.models.gemma4 import Gemma4, gemma_layers
from localspec.models.weights import Weights
from localspec.program.draft_head import draft_head_of
from localspec.program.operands import Ring, Tensor
from localspec.program.recorder import Recorder


class Assistant:
    """A ring of `states` holds the target's output at each real position, and this one's guess at each drafted one."""

    def __init__(self, weights: Weights, target: Decoder) -> None:
        width, self.tapped_width = weights.size("embedding_length"), weights.size("embedding_length_out")
        if not isinstance(target, Gemma4) or target.width != self.tapped_width:
            raise weights.refusal(
                f"is the assistant of a gemma4 of width {self.tapped_width}, "
                f"and this is a {target.architecture} of width {target.width}"
            )
        self.embedding = target.embedding
        self.merge = weights.matrix("nextn.pre_projection", width, 2 * target.width)
        self.layers = gemma_layers(weights, target.last_caches)
        self.norm = weights.norm("output_norm", width)
        self.next_state = weights.matrix("nextn.post_projection", target.width, width)
        self.head = weights.matrix("token_embd", target.vocabulary, width)
        self.draft_head = draft_head_of(self.head)
        weights.skip("masked_embd_centroids", "masked_embd_ordering")  # a shortlist, as the draft head is

    def draft_logits(self, p: Recorder, states: Ring) -> Tensor:
        x = p.merge(p.concat(p.embed(self.embedding), None, p.load_hidden(states, lag=1), None), self.merge)
        for layer in self.layers:
            x = layer.feed_forward(p, layer.attend(p, x))
        p.save_hidden(p.project(x, self.next_state, norm=self.norm), states)
        return p.lm_head(x, self.head, self.norm, last_row=True, draft_head=self.draft_head)
