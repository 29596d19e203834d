"""Rotary positions, and attention over a cache whose pages are [slot, head, stored head]."""

from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from localspec.backends.reference.frame import Frame
from localspec.program import ops
from localspec.program.operands import PAGE_TOKENS, Buffer, Cache, Rope


def rope_angles(op: ops.RopeAngles, frame: Frame) -> None:
    angles = np.outer(frame.positions, op.frequencies.astype(np.float64))
    table = op.magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    frame.tensors[op.out] = frame.upload(table.astype(np.float32))


def remember(op: ops.Remember, frame: Frame) -> None:
    cache = op.cache
    tail = frame.tensors[op.x][:, -2 * cache.heads * cache.head_size :]
    keys, values = torch.unflatten(tail, -1, (2, cache.heads, cache.head_size)).unbind(1)
    keys = _turn(frame.normalise(keys, op.norm), op.rope, frame)
    place = _places(cache, frame.positions, frame)
    for buffer, kind, heads in ((cache.keys, cache.key_type, keys), (cache.values, cache.value_type, values)):
        _slots(buffer, cache, frame)[place] = gguf.quantize(heads.contiguous().cpu().numpy(), kind).view(np.uint8)


def attend(op: ops.Attend, frame: Frame) -> None:
    cache = op.cache
    queries = frame.tensors[op.x][:, : op.heads * cache.head_size].reshape(-1, op.heads, cache.head_size)
    queries = torch.unflatten(_turn(frame.normalise(queries, op.norm), op.rope, frame), 1, (cache.heads, -1))
    seen = np.arange(frame.positions[-1] + 1)
    keys, values = (
        frame.upload(gguf.dequantize(_slots(buffer, cache, frame)[_places(cache, seen, frame)], kind))
        for buffer, kind in ((cache.keys, cache.key_type), (cache.values, cache.value_type))
    )
    # r: row, h: cache head, g: query head in its group, p: position seen, d: dimension
    scores = torch.einsum("rhgd,phd->hgrp", queries, keys) * cache.head_size**-0.5
    hidden = frame.upload(seen > frame.positions[:, None])
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    frame.tensors[op.out] = torch.einsum("hgrp,phd->rhgd", weights, values).flatten(1)


def _turn(heads: torch.Tensor, rope: Rope, frame: Frame) -> torch.Tensor:
    cosines, sines = frame.tensors[rope.angles][:, None].chunk(2, dim=-1)
    end = 2 * rope.pairs
    first, second = (
        (slice(0, end, 2), slice(1, end, 2)) if rope.neighbours else (slice(rope.pairs), slice(rope.pairs, end))
    )
    turned = heads.clone()
    turned[..., first] = heads[..., first] * cosines - heads[..., second] * sines
    turned[..., second] = heads[..., first] * sines + heads[..., second] * cosines
    return turned


def _slots(buffer: Buffer, cache: Cache, frame: Frame) -> NDArray[np.uint8]:
    return frame.buffers[buffer].reshape(buffer.shape[0], PAGE_TOKENS, cache.heads, -1)


def _places(cache: Cache, positions: NDArray[Any], frame: Frame) -> tuple[NDArray[Any], NDArray[Any]]:
    return frame.buffers[cache.page_table][positions // PAGE_TOKENS], positions % PAGE_TOKENS
