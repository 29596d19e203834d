"""Runs models and single ops on a device, below the engine."""

import gguf
import numpy as np
from scipy.special import log_softmax

from localspec.backends.choice import open_device
from localspec.files.gguf_file import GgufTensor, open_gguf
from localspec.models.families import read_model
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Ring, Table
from localspec.program.recorder import record, settling
from localspec.program.round_state import RoundState, Span

# The normalised squared error of a matmul whose activations have 8 bits, or 16
EIGHT_BIT_LIMIT, SIXTEEN_BIT_LIMIT = 5e-4, 1e-5


def ring(rows, width):
    return Ring.of("ring", rows, width)


def as_tensor(values, name="tensor"):
    values = np.ascontiguousarray(values, np.float32)
    return GgufTensor(name, gguf.GGMLQuantizationType.F32, values.shape, values.view(np.uint8).ravel())


def load(device, programs):
    device = open_device(device, 1 if device == "torch" else 2) if isinstance(device, str) else device
    device.load(programs, lambda *_: None)
    return device


def spans(total, sizes):
    """Cuts `total` positions into passes whose sizes go round `sizes`."""
    position, sizes = 0, np.atleast_1d(sizes)
    for size in np.resize(sizes, total):
        if position < total:
            yield Span(position, int(min(size, total - position)))
        position += int(size)


class Rows:
    """Records function(p, x), where x has the given rows in turn, and gives its output for every row."""

    def __init__(self, device, rows, function, layout=None):
        self.count, state = len(rows), RoundState(len(rows), len(rows))

        def recorded(p):
            out = function(p, p.embed(Table(as_tensor(rows))))
            self._out = ring(self.count, out.width)
            p.export(out, self._out)

        self._program = record(state, self.count, recorded)
        self.tokens, self._settle = state.tokens, settling(self._program)
        self.device = load(device, [self._program, self._settle])
        self.device.write(state.tokens, np.arange(self.count))
        if layout:
            shuffle_pages(self.device, layout)

    def run(self, span):
        self.device.run(self._program if span.rows else self._settle, span)
        return self.device.read(self._out.buffer)

    def in_passes_of(self, sizes=None):
        return [self.run(span) for span in spans(self.count, sizes or self.count)][-1]


class ModelRunner:
    def __init__(self, path, device, context=512, cache=("f16", "f16")):
        self.layout = CacheLayout(context, *cache)
        model = read_model(open_gguf(path), self.layout)
        self._state, self._logits = RoundState(model.vocabulary, context), ring(context, model.vocabulary)
        self._program = record(self._state, context, lambda p: p.export(model.logits(p), self._logits))
        self.device = load(device, [self._program])
        shuffle_pages(self.device, self.layout)

    def logits(self, tokens, sizes=None):
        self.device.write(self._state.tokens, np.array(tokens))
        for span in spans(len(tokens), sizes or len(tokens)):
            self.device.run(self._program, span)
        return self.device.read(self._logits.buffer)[: len(tokens)]


def shuffle_pages(device, layout):
    if layout.paged:
        device.write(layout.page_table, np.arange(layout.pages)[::-1])


def relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


def mean_kl(logits, expected_logits):
    expected, actual = (log_softmax(each.astype(np.float64), axis=-1) for each in (expected_logits, logits))
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()


def same_bits(a, b):
    return np.isfinite(a).all() and a.tobytes() == b.tobytes()
