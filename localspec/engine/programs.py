"""The recorded programs of a target and its drafters. Recording needs no device."""

from localspec.models.decoder import Decoder
from localspec.program.cache_layout import CacheLayout
from localspec.program.recorder import PassKind, record, state_committing
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import Drafter


class ModelPrograms:
    def __init__(
        self, model: Decoder, drafters: list[Drafter], buffers: StepBuffers, layout: CacheLayout, prefill_rows: int
    ) -> None:
        self.drafters, self.buffers, self.layout = drafters, buffers, layout
        taps = [tap for drafter in drafters for tap in drafter.taps]
        prefill_taps = [tap for drafter in drafters for tap in drafter.prefill_taps]
        self.prefill = record(buffers, prefill_rows, lambda p: model.hidden(p, prefill_taps), PassKind.PREFILL)
        self.verify = record(buffers, buffers.step_rows, lambda p: p.verify(model.logits(p, taps)))
        self.commit_state = state_committing(self.verify)
        self.all = [self.prefill, self.verify, self.commit_state, *(each for one in drafters for each in one.programs)]
