"""The frame of every family: an embedding, a stack of layers and an output head."""

from collections.abc import Callable, Sequence

from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.operands import Matrix, Rope, Tensor
from localspec.program.recorder import Recorder

Mixer = Callable[[Recorder, Tensor, Rope], Tensor]
Layer = tuple[Mixer, Callable[[Recorder, Tensor], Tensor]]


class Decoder:
    def __init__(self, weights: Weights, rotary: Rotary, layers: Sequence[Layer]) -> None:
        width = weights.size("embedding_length")
        self.vocabulary = len(weights.metadata.strings("tokenizer.ggml.tokens"))
        self.rotary = rotary
        self.layers = layers
        self.embedding = weights.tensor("token_embd.weight", self.vocabulary, width)
        self.norm = weights.norm("output_norm", width)
        if "output.weight" in weights:
            self.head = weights.matrix("output", self.vocabulary, width)
        else:
            self.head = Matrix(self.embedding, weights.bias("output", self.vocabulary))

    def hidden(self, p: Recorder) -> Tensor:
        """The residual stream after the last layer, for the tokens of the pass."""
        x, rope = p.embed(self.embedding), self.rotary.record(p)
        for mix, feed_forward in self.layers:
            x = feed_forward(p, mix(p, x, rope))
        return x

    def logits(self, p: Recorder) -> Tensor:
        # The head's input has outliers, and nothing after it averages their rounding away.
        return p.project(self.hidden(p), self.head, norm=self.norm, precise=True)

    def draft_logits(self, p: Recorder) -> Tensor:
        return p.project(self.hidden(p), self.head, norm=self.norm, last_row=True)
