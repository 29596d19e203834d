"""The frame of every family: an embedding, a stack of layers and an output head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from localspec.models.ngram_table import NgramTable
from localspec.models.weights import Weights
from localspec.program.draft_head import draft_head_of
from localspec.program.operands import Matrix, Ring, Tensor
from localspec.program.recorder import Recorder

Layer = Sequence[Callable[[Recorder, Tensor], Tensor]]  # its blocks, each from the residual stream to the next


class Tap(NamedTuple):
    """Hidden states that the target saves for a drafter, or that an embedding model pools."""

    ring: Ring
    layer: int | None = None  # whose input it is; None is the output head's, after the final RMSNorm
    column: int = 0


class Decoder:
    ngrams: NgramTable | None = None  # whose rows the host writes before each pass

    def __init__(
        self,
        weights: Weights,
        layers: Sequence[Layer],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        softcap: float = 0.0,
        normed: bool = True,
    ) -> None:
        self.architecture = weights.architecture
        self.width = width = weights.size("embedding_length")
        self.vocabulary = weights.vocabulary()
        self.layers, self.softcap = layers, softcap
        table = weights.table("token_embd", self.vocabulary, width)
        self.embedding = replace(table, scale=table.scale * embedding_scale)
        self.norm = weights.norm("output_norm", width) if normed else None
        if "output.weight" in weights:
            self.head = weights.matrix("output", self.vocabulary, width)
        else:
            scales = np.array([table.scale], np.float32)
            self.head = Matrix(table.tensor, weights.bias("output", self.vocabulary), scales)
        if logit_scale != 1:
            self.head = self.head.times(logit_scale)
        self.draft_head = draft_head_of(self.head)  # takes memory only if a drafter uses it

    def hidden(self, p: Recorder, taps: Sequence[Tap] = (), images: Ring | None = None) -> Tensor:
        """What the final RMSNorm takes, for the tokens of the pass. `images` has the embeddings of any image's rows."""
        x = p.embed(self.embedding)
        x = self._input(p, p.embed_images(x, images) if images else x)
        for index, blocks in enumerate([*self.layers, ()]):
            for tap in (tap for tap in taps if tap.layer == index):
                p.save_hidden(self._tapped(p, x, index), tap.ring, column=tap.column)
            for block in blocks:
                x = p.end_block(block(p, x))
        x = self._output(p, x)
        for tap in (tap for tap in taps if tap.layer is None):
            p.save_hidden(x, tap.ring, norm=self.norm)
        return x

    def logits(self, p: Recorder, taps: Sequence[Tap] = ()) -> Tensor:
        # The head's input has outliers, and nothing after it averages their rounding away.
        return self._logits(p, self.hidden(p, taps), precise=True)

    def draft_logits(self, p: Recorder) -> Tensor:
        return self._logits(p, self.hidden(p), last_row=True, draft_head=self.draft_head)

    def _logits(self, p: Recorder, x: Tensor, last_row: bool = False, **options: Any) -> Tensor:
        logits = p.lm_head(x, self.head, self.norm, last_row=last_row, **options)
        return p.softcap(logits, self.softcap, last_row=last_row) if self.softcap else logits

    # A family with another form of residual stream replaces these three.

    def _input(self, p: Recorder, x: Tensor) -> Tensor:
        return x

    def _tapped(self, p: Recorder, x: Tensor, layer: int) -> Tensor:
        return x

    def _output(self, p: Recorder, x: Tensor) -> Tensor:
        return x
