"""RoPE, and attention over a KV cache whose pages are [position, KV head, bytes]."""

from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from localspec.backends.reference.frame import Frame
from localspec.program import ops
from localspec.program.operands import PAGE_TOKENS, Buffer, KVLayer, Rope


def rope_angles(op: ops.RopeAngles, frame: Frame) -> None:
    angles = np.outer(frame.positions + frame.span.rope_offset, op.frequencies.astype(np.float64))
    table = op.magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    frame.tensors[op.out] = frame.upload(table.astype(np.float32))


def write_kv(op: ops.WriteKv, frame: Frame) -> None:
    cache = op.cache
    tail = frame.tensors[op.x][:, -2 * cache.heads * cache.head_size :]
    keys, values = torch.unflatten(tail, -1, (2, cache.heads, cache.head_size)).unbind(1)
    keys = _hadamard(_rope(frame.rms_norm(keys, op.norm), op.rope, frame), cache.key_rotation)
    values = _hadamard(values, cache.value_rotation)
    place = _places(cache, frame.positions, frame)
    for buffer, kind, heads in ((cache.keys, cache.key_type, keys), (cache.values, cache.value_type, values)):
        _pages(buffer, cache, frame)[place] = gguf.quantize(heads.contiguous().cpu().numpy(), kind).view(np.uint8)


def attend(op: ops.Attend, frame: Frame) -> None:
    cache = op.cache
    head_width = cache.head_size * (1 + op.gated)
    heads = frame.tensors[op.x][:, : op.heads * head_width].reshape(-1, op.heads, head_width)
    queries = _rope(frame.rms_norm(heads[..., : cache.head_size], op.norm), op.rope, frame)
    queries = torch.unflatten(_hadamard(queries, cache.key_rotation), 1, (cache.heads, -1))
    seen = np.arange(max(0, frame.positions[0] - op.window + 1) if op.window else 0, frame.positions[-1] + 1)
    keys, values = (
        frame.upload(gguf.dequantize(_pages(buffer, cache, frame)[_places(cache, seen, frame)], kind))
        for buffer, kind in ((cache.keys, cache.key_type), (cache.values, cache.value_type))
    )
    # r: row, h: KV head, g: query head in its group, p: position seen, d: dimension
    scores = torch.einsum("rhgd,phd->hgrp", queries, keys) * cache.head_size**-0.5
    behind = frame.positions[:, None] - seen
    hidden = frame.upload((behind < 0) & op.causal | (behind >= op.window) & (op.window > 0))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    out = _hadamard(torch.einsum("hgrp,phd->rhgd", weights, values), cache.value_rotation).flatten(1)
    frame.tensors[op.out] = out * heads[..., cache.head_size :].sigmoid().flatten(1) if op.gated else out


def _hadamard(heads: torch.Tensor, run: int) -> torch.Tensor:
    signs = 1.0 - 2.0 * (np.bitwise_count(np.arange(run)[:, None] & np.arange(run)) % 2)
    return (heads.reshape(-1, run) @ torch.from_numpy(signs * run**-0.5).to(heads)).reshape(heads.shape)


def _rope(heads: torch.Tensor, rope: Rope, frame: Frame) -> torch.Tensor:
    cosines, sines = frame.tensors[rope.angles][:, None].chunk(2, dim=-1)
    end = 2 * rope.pairs
    first, second = (
        (slice(0, end, 2), slice(1, end, 2)) if rope.neighbours else (slice(rope.pairs), slice(rope.pairs, end))
    )
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cosines - heads[..., second] * sines
    rotated[..., second] = heads[..., first] * sines + heads[..., second] * cosines
    return rotated


def _pages(buffer: Buffer, cache: KVLayer, frame: Frame) -> NDArray[np.uint8]:
    return frame.buffers[buffer].reshape(cache.pages, PAGE_TOKENS, cache.heads, -1)


def _places(cache: KVLayer, positions: NDArray[Any], frame: Frame) -> tuple[NDArray[Any], NDArray[Any]]:
    blocks, offsets = np.divmod(positions, PAGE_TOKENS)
    return np.array(frame.span.block_table())[blocks] if cache.paged else blocks % cache.pages, offsets
