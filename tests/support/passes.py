"""Runs models and single ops on a device, below the engine."""

from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from localspec.backends.choice import open_device
from localspec.backends.gpu.checks.cases import rows as cases
from localspec.backends.gpu.checks.cases.rows import as_tensor, relative_error, same_bits, shuffled, spans
from localspec.gguf.reader import open_gguf
from localspec.models.families import read_model
from localspec.program.batch import Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS, Ring
from localspec.program.recorder import PassKind, record
from localspec.program.step_buffers import StepBuffers

__all__ = ["as_tensor", "relative_error", "same_bits", "shuffled", "spans"]

# The normalised squared error of a matmul whose activations have 8 bits, or 16
EIGHT_BIT_LIMIT, SIXTEEN_BIT_LIMIT = 5e-4, 1e-5


def ring(rows, width):
    return Ring.of("ring", rows, width)


def load(device, programs):
    device = open_device(device, 1 if device == "torch" else 2) if isinstance(device, str) else device
    device.load_programs(programs)
    return device


class LoadedRows:
    """The rows of a self-test case, on a device."""

    def __init__(self, rows):
        self._rows = rows

    def __getattr__(self, name):
        return getattr(self._rows, name)

    def in_passes_of(self, sizes=None, kind=None):
        """Without a kind, the passes that are too long for decoding are prefill."""
        self._rows.kind = kind
        outputs = [self.run(span) for span in spans(self.count, sizes or self.count)]
        self._rows.kind = None
        return outputs[-1]


def loaded(device, rows):
    rows.attach(load(device, rows.programs))
    return LoadedRows(rows)


def Rows(device, rows, function, layout=None):
    return loaded(device, cases.Rows(rows, function, layout))


class ModelRunner:
    def __init__(self, path, device, context=512, cache=("f16", "f16"), prefill_rows=0):
        self.layout = CacheLayout(context, *cache, prefill_rows=prefill_rows)
        self._model = model = read_model(open_gguf(path), self.layout)
        self._state, self._logits = StepBuffers(model.vocabulary, context), ring(context, model.vocabulary)
        self._program = record(
            self._state, self.layout.prefill_rows, lambda p: p.save_hidden(model.logits(p), self._logits)
        )
        self._prefill = replace(self._program, kind=PassKind.PREFILL)
        self.device = load(device, [self._program, self._prefill])

    def logits(self, tokens, sizes=None, kind=None):
        """Without a kind, the passes that are too long for decoding are prefill."""
        self.device.write(self._state.tokens, np.array(tokens))
        for span in spans(len(tokens), sizes or len(tokens)):
            prefill = kind is PassKind.PREFILL if kind else span.rows > MAX_DECODE_ROWS
            write_ngrams(self.device, self._model, tokens, span)
            self.device.run(self._prefill if prefill else self._program, shuffled(span, self.layout))
        return self.device.read(self._logits.buffer)[: len(tokens)]

    def logits_at(self, position):
        """Again, in a pass of one row."""
        self.device.run(self._program, shuffled(Span(position, 1), self.layout))
        return self.device.read(self._logits.buffer, position, 1)[0]


def write_ngrams(device, model, tokens, span):
    if table := model.ngrams:
        for position, row in enumerate(table.embeddings(tokens[: span.position + span.rows], span.rows), span.position):
            device.write(table.ring.buffer, row[None], position % table.ring.rows)


def mean_kl(logits, expected_logits):
    expected, actual = (log_softmax(each.astype(np.float64), axis=-1) for each in (expected_logits, logits))
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()
