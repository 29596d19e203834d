"""The GPU kernels' roundings in PyTorch, for prompts that are too long for the emulator.

test_int8_prefill.py holds it to the kernels' source.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import hadamard
from torch.nn.functional import pad

from localspec.backends.gpu.calls import constant
from localspec.backends.gpu.lowering import calls_for
from localspec.backends.gpu.lowering.dispatch import Arithmetic
from localspec.backends.reference import attention
from localspec.backends.reference.device import _FUNCTIONS, ReferenceDevice
from localspec.backends.reference.frame import Frame, decode
from localspec.program import ops

_CHUNK = constant("CHUNK_TOKENS")
_MIXER = torch.tensor(hadamard(8).reshape(-1, 1) * hadamard(64) / 8).float()


def in_halves(rows):
    """A power of two keeps each row within f16's range."""
    scale = torch.exp2(14 - torch.frexp(rows.abs().amax(-1, keepdim=True)).exponent.float())
    return (rows * scale).half().float() / scale


def in_int8(rows):
    """The mixed rows, as they are once rounded."""
    rows = pad(torch.as_tensor(rows).float(), (0, -rows.shape[1] % 64))
    rows = (rows.reshape(-1, 64) @ _MIXER).reshape(rows.shape)
    step = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return rows.div_(step).round_().mul_(step)


def on_the_bus(rows, bits):
    """As an all-reduce sends them: the values of 16 bytes share an exponent. test_collectives.py holds it to that."""
    rows, count = torch.as_tensor(rows), 4 * (30 // bits)
    pieces = torch.unflatten(pad(rows, (0, -rows.shape[1] % count)), 1, (-1, count))
    step, most = torch.exp2(torch.frexp(pieces.abs().amax(-1, keepdim=True)).exponent + 1.0 - bits), 2 ** (bits - 1) - 1
    return ((pieces / step).round().clamp(-most, most) * step).flatten(1)[:, : rows.shape[1]]


@dataclass
class _Frame(Frame):
    weights: object = None
    eight_bits: bool = False

    def rms_norm(self, x, norm):
        self._factors = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) if norm else 1
        return super().rms_norm(x, norm)

    def multiply(self, matrix, x, expert=0):
        """The kernels apply the norm's factor to the sums, so rows are rounded without it."""
        self.decoded = {(matrix.source, expert): self.weights(matrix.source, expert, self.eight_bits)}
        rounded = in_int8(x) if self.eight_bits else in_halves(x / self._factors) * self._factors
        return super().multiply(matrix, rounded, expert)


class GpuArithmetic(ReferenceDevice):
    """The GPU's own lowering says which matmuls are in 8 bits."""

    def __init__(self, variants):
        super().__init__("cpu", 1)
        self.variants, self._weights = variants, functools.cache(self._rounded)
        self.prefill_rows = variants.most_prefill_rows

    def load(self, placement, progress):
        super().load(placement, progress)
        for weights in self._decoded.values():
            weights.copy_(weights.half())

    def close(self):
        super().close()
        self._weights.cache_clear()

    def _rounded(self, source, expert, eight_bits):
        weights = self._decoded.get((source, expert))
        weights = decode(source, expert).half().float() if weights is None else weights
        return in_int8(weights) if eight_bits else weights

    def _execute(self, program, batch):
        arithmetic, [span] = Arithmetic.of(program, self.variants), batch.spans
        frame = _Frame(span, self._device, self.arrays, {}, weights=self._weights)
        with torch.inference_mode():
            for op in program.ops:
                calls = {call.kernel: call for call in calls_for(op, span.rows, arithmetic)}
                frame.eight_bits = "quantize_weights" in calls
                if isinstance(op, ops.Attend):
                    arguments = calls["merge_splits"].arguments
                    _attend(op, frame, arguments["splits"], arguments["stripe"] * _CHUNK)
                else:
                    _FUNCTIONS[type(op)](op, frame)


def _attend(op, frame, splits, stripe):
    """The queries and the cache are f16."""
    cache, positions = op.cache, torch.from_numpy(frame.positions)
    assert op.causal and not op.window and cache.key_type.name == cache.value_type.name == "F16"
    head_width = cache.head_size * (1 + op.gated)
    heads = frame.tensors[op.x][:, : op.heads * head_width].reshape(-1, op.heads, head_width)
    queries = attention._rope(frame.rms_norm(heads[..., : cache.head_size], op.norm), op.rope, frame)
    queries = (queries * (math.log2(math.e) * cache.head_size**-0.5)).half().float()
    queries = torch.unflatten(queries, 1, (cache.heads, -1))
    places = attention._places(cache, np.arange(frame.positions[-1] + 1), frame)
    keys, values = (
        frame.upload(attention._pages(buffer, cache, frame)[places].view(np.float16)).float().transpose(0, 1)
        for buffer in (cache.keys, cache.values)
    )
    keys, values = (pad(each, (0, 0, 0, splits * stripe)) for each in (keys, values))
    results = []
    for block, at in zip(queries.split(32), positions.split(32), strict=True):  # whose scores stay in the CPU's cache
        used = min(splits, int(at[-1]) // stripe + 1)
        first, end = int(at[0]), (int(at[-1]) // (used * stripe) + 1) * used * stripe
        scores = block.transpose(0, 1).flatten(1, 2) @ keys[:, :end].mT  # [cache head, row and head, position]
        later = torch.arange(first, end) > at.repeat_interleave(block.shape[2])[:, None]
        scores[..., first:].masked_fill_(later, -torch.inf)
        result = _weighted_mean(scores, values[:, :end], used, stripe)
        results.append(torch.unflatten(result, 1, (len(block), -1)).transpose(0, 1).flatten(1))
    out = torch.cat(results)
    frame.tensors[op.out] = out * heads[..., cache.head_size :].sigmoid().flatten(1) if op.gated else out


def _weighted_mean(scores, values, splits, stripe):
    """The splits take stripes in turn. The weights are f16, against a whole power of two, and so is a split's mean."""
    # h: cache head, q: query, t: turn, s: split, p: position in a stripe, d: dimension
    scores, values = (torch.unflatten(*each, (-1, splits, stripe)) for each in ((scores, 2), (values, 1)))
    levels = scores.amax((2, 4), keepdim=True).clamp(min=-1e30).round() - 10
    weights = scores.sub_(levels).exp2_()
    totals, levels = weights.sum(-1, keepdim=True).sum(2), levels[:, :, 0]
    sums = torch.einsum("hqtsp,htspd->hqsd", weights.copy_(weights.half()), values)
    shares = totals * (levels - levels.amax(2, keepdim=True)).exp2()
    return ((sums / totals.clamp(min=1)).half() * shares).sum(2) / shares.sum(2)
