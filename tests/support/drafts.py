"""Watches an attached drafter at work."""

import numpy as np

from localspec.engine.requests import Sampling
from localspec.engine.runner import ModelRunner
from localspec.program import ops
from localspec.program.operands import Ring
from localspec.program.recorder import Recorder
from support.replies import reply

# The name of a trained drafter's modules: its target's file, the --draft, and a fixed length
TRAINED_DRAFTERS = {
    "mtp": ("target_with_mtp", "mtp", 3),
    "dflash1": ("target", "dflash1", 7),
    "dflash2": ("target", "dflash2", 7),
}


def export_draft_logits(monkeypatch):
    """Makes drafters that are loaded from now on keep their logits, by position, in the ring that this returns."""
    ring, propose = Ring.of("draft logits", 64, 288), Recorder.propose

    def export_and_propose(p, logits, **options):
        p.save_hidden(logits, ring)
        propose(p, logits, **options)

    monkeypatch.setattr(Recorder, "propose", export_and_propose)
    return ring


def read_drafts(runner, sequence, span):
    tokens = runner.programs.buffers.tokens
    return runner.device.read(tokens, sequence.slot * tokens.slot_rows + span.position + 1, span.rows - 1).tolist()


def drafted_rounds(engine, ring, prompt, tokens):
    """For each round of a greedy reply: the text so far, the drafts, and their logits."""
    runner, found = engine.runner, []
    block = any(isinstance(op, ops.Propose) and op.block for each in runner.programs.all for op in each.ops)

    class Watching(ModelRunner):
        def verify(self, parts, masked):
            [(sequence, span)] = parts
            positions = span.position + block + np.arange(span.rows - 1)
            logits = self.device.read(ring.buffer)[positions % ring.rows]
            found.append((list(sequence.tokens), read_drafts(self, sequence, span), logits))
            return super().verify(parts, masked)

    engine.runner = Watching(engine.device, runner.programs)
    finished = reply(engine, prompt, Sampling(temperature=0), tokens, ignore_eos=False)
    engine.runner = runner
    return [each for each in found if each[1]], finished


def expected_draft(trained, which, text, count):
    return trained.mtp_draft(text, count) if which == "mtp" else trained.dflash_draft(which, text, count)


def options_for(trained, which):
    target, draft, length = TRAINED_DRAFTERS[which]
    return {"model": getattr(trained, target), "draft": getattr(trained, draft, draft), "draft_len": length}
