"""The recorded programs of a target and its drafters. Recording needs no device."""

from localspec.models.decoder import Decoder
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS, Ring
from localspec.program.recorder import PassKind, Recorder, record, state_committing
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import Drafter


class ModelPrograms:
    def __init__(
        self,
        model: Decoder,
        drafters: list[Drafter],
        buffers: StepBuffers,
        layout: CacheLayout,
        *,
        logits_all: bool = False,
        images: bool = False,
    ) -> None:
        self.drafters, self.buffers, self.layout = drafters, buffers, layout
        self.ngrams = model.ngrams
        taps = [tap for drafter in drafters for tap in drafter.taps]
        prefill_taps = [tap for drafter in drafters for tap in drafter.prefill_taps]
        self.logits = Ring.of("logits", MAX_DECODE_ROWS, model.vocabulary, buffers.slots) if logits_all else None
        self.images = Ring.of("a chunk's image embeddings", layout.prefill_rows, model.width) if images else None

        def verify(p: Recorder) -> None:
            logits = model.logits(p, taps)
            if self.logits:
                p.save_hidden(logits, self.logits)
            p.verify(logits)

        self.prefill = record(
            buffers, layout.prefill_rows, lambda p: model.hidden(p, prefill_taps, self.images), PassKind.PREFILL
        )
        self.verify = record(buffers, buffers.step_rows, verify)
        self.commit_state = state_committing(self.verify)
        self.all = [self.prefill, self.verify, self.commit_state, *(each for one in drafters for each in one.programs)]
