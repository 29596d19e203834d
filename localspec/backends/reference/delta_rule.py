"""Gated DeltaNet, one position at a time, on a state of [value head, key, value]."""

import numpy as np
import torch
from torch.nn import functional

from localspec.backends.reference.frame import Frame
from localspec.program import ops
from localspec.program.operands import Recurrence


def delta_rule(op: ops.DeltaRule, frame: Frame) -> None:
    layer, x = op.recurrence, frame.tensors[op.x]
    channels, gates = layer.convolution.shape[1], 2 * layer.value_heads
    records = torch.cat([x[:, :channels], x[:, -gates:]], dim=-1)
    outputs = _advance(layer, records, frame)[frame.span.replayed :]
    gate = functional.sigmoid if layer.sigmoid_gate else functional.silu
    frame.tensors[op.out] = frame.rms_norm(outputs, layer.norm).flatten(1) * gate(x[:, channels:-gates])
    latest = slice(-layer.records.rows, None)
    frame.buffers[layer.records.buffer][frame.positions[latest] % layer.records.rows] = records[latest].cpu().numpy()


def commit_state(op: ops.CommitState, frame: Frame) -> None:
    _advance(op.recurrence, torch.zeros(0, op.recurrence.records.width, device=frame.device), frame)


def _advance(layer: Recurrence, new_records: torch.Tensor, frame: Frame) -> torch.Tensor:
    """The output [position, value head, value] of the replayed positions and the new ones."""
    span, heads, size = frame.span, layer.value_heads, layer.size
    start, count = span.position - span.replayed, span.replayed + span.rows
    records = torch.cat(
        [frame.load_hidden(layer.records, np.arange(start - layer.taps + 1, span.position)), new_records]
    )
    inputs, betas, alphas = records[:, : -2 * heads], *records[layer.taps - 1 :, -2 * heads :].chunk(2, dim=-1)
    taps = [weights * inputs[tap : tap + count] for tap, weights in enumerate(frame.upload(layer.convolution))]
    mixed = functional.silu(torch.stack(taps).sum(0)).reshape(count, 2 * layer.key_heads + heads, size)
    units, values = mixed[:, :-heads], mixed[:, -heads:]
    units = units * torch.rsqrt(units.square().sum(-1, keepdim=True) + layer.norm.epsilon)
    queries, keys = (each.repeat(1, heads // layer.key_heads, 1) for each in units.chunk(2, dim=1))
    decays = (frame.upload(layer.decay_rates) * functional.softplus(alphas + frame.upload(layer.decay_bias))).exp()

    stored = frame.buffers[layer.state].reshape(heads, size, size)
    state, outputs = frame.upload(stored if start else np.zeros_like(stored)), torch.empty_like(values)
    for step in range(count):
        state = state * decays[step, :, None, None]
        deltas = betas[step, :, None].sigmoid() * (values[step] - torch.einsum("hkv,hk->hv", state, keys[step]))
        state = state + keys[step, :, :, None] * deltas[:, None]
        outputs[step] = torch.einsum("hkv,hk->hv", state, queries[step]) * size**-0.5
        if step + 1 == count - span.pending:
            stored[:] = state.cpu().numpy()
    return outputs
