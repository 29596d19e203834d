"""RoPE, and attention over a KV cache whose pages are [position, KV head, bytes]. An indexer's are [block, size]."""

from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from localspec.backends.reference.frame import Frame
from localspec.program import ops
from localspec.program.operands import PAGE_TOKENS, Buffer, IndexLayer, KVLayer, Rope, Selection


def rope_angles(op: ops.RopeAngles, frame: Frame) -> None:
    places = frame.span.rope_positions()
    offsets = places.clip(0) * [0, 1, 1]  # by Axis
    positions = places[:, :1] + (0 if op.axes is None else offsets[:, op.axes])
    angles = positions * op.frequencies.astype(np.float64)
    table = op.magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    frame.tensors[op.out] = frame.upload(table.astype(np.float32))


def write_kv(op: ops.WriteKv, frame: Frame) -> None:
    cache = op.cache
    tail = frame.tensors[op.x][:, -(2 - op.keys_as_values) * cache.heads * cache.head_size :]
    parts = torch.unflatten(tail, -1, (-1, cache.heads, cache.head_size))
    keys, values = parts[:, 0], frame.rms_norm(parts[:, -1], op.value_norm)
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
    span = frame.span
    positions = np.full(span.rows, span.position - span.replayed) if op.borrowed else frame.positions
    end = max(1, positions[-1] + 1 - op.borrowed) + span.ahead
    seen = np.arange(max(0, positions[0] - op.window + 1) if op.window else 0, end)
    keys, values = (
        frame.upload(gguf.dequantize(_pages(buffer, cache, frame)[_places(cache, seen, frame)], kind))
        for buffer, kind in ((cache.keys, cache.key_type), (cache.values, cache.value_type))
    )
    # r: row, h: KV head, g: query head in its group, p: position seen, d: dimension
    warmth = 1 + op.temperature_scale * np.log1p(span.rope_positions()[:, 0] // op.temperature_length)
    scales = frame.upload((op.gain * cache.head_size**-0.5 * warmth[:, None]).astype(np.float32))
    scores = torch.einsum("rhgd,phd->hgrp", queries, keys) * scales
    behind = positions[:, None] - seen
    hidden = (behind < 0) & op.causal | (behind >= op.window) & (op.window > 0)
    if op.selection:
        hidden |= ~_selected(op.selection, seen, frame)
    scores = scores.masked_fill(frame.upload(hidden), -torch.inf)
    if op.sinks is not None:
        scores = torch.cat(
            [scores, frame.upload(op.sinks).reshape(cache.heads, -1, 1, 1).expand_as(scores[..., :1])], -1
        )
    weights = scores.softmax(-1)[..., : len(seen)]
    out = _hadamard(torch.einsum("hgrp,phd->rhgd", weights, values), cache.value_rotation).flatten(1)
    frame.tensors[op.out] = out * heads[..., cache.head_size :].sigmoid().flatten(1) if op.gated else out


def write_index(op: ops.WriteIndex, frame: Frame) -> None:
    index, x, size = op.index, frame.tensors[op.x], op.index.block_size
    blocks = np.arange(frame.span.position // size, (frame.span.position + len(x)) // size)
    earlier = frame.load_hidden(index.recent, np.arange(frame.span.position // size * size, frame.span.position))
    rows = torch.cat([earlier, x])[: len(blocks) * size].reshape(len(blocks), size, op.width)
    means = rows[..., index.heads * index.size :][..., : index.size].mean(1, keepdim=True)
    keys = _rotate(frame.rms_norm(means, op.norm), rows[:, 0, -2 * index.pairs :], False)
    _index_keys(index, frame)[_cache_slots(blocks * size, frame) // size] = keys[:, 0].cpu().numpy()


def select_blocks(op: ops.SelectBlocks, frame: Frame) -> None:
    index, x, size = op.index, frame.tensors[op.x], op.index.block_size
    heads = x[:, : index.heads * index.size].reshape(-1, index.heads, index.size)
    queries = _rotate(frame.rms_norm(heads, op.norm), x[:, -2 * index.pairs :], False)
    names = _cache_slots(np.arange(0, frame.positions[-1] + 1, size), frame) // size
    scores = (queries @ frame.upload(_index_keys(index, frame)[names]).T).relu().sum(1).cpu().numpy()
    lists = np.zeros((len(x), op.out.width), np.float32)
    for row, position in enumerate(frame.positions):
        whole, partial = divmod(position + 1, size)
        blocks = [*sorted(np.argsort(-scores[row, :whole], stable=True)[: op.budget]), *[whole] * bool(partial)]
        lists[row, : len(blocks)] = names[blocks]
    frame.tensors[op.out] = frame.upload(lists)


def _selected(selection: Selection, seen: NDArray[Any], frame: Frame) -> NDArray[np.bool_]:
    """[row, position seen]"""
    size, lists = selection.block_size, frame.tensors[selection.blocks].cpu().numpy()
    whole, partial = np.divmod(frame.positions + 1, size)
    counts, names = np.minimum(whole, selection.budget) + (partial > 0), _cache_slots(seen, frame) // size
    return np.array([np.isin(names, blocks[:count]) for blocks, count in zip(lists, counts, strict=True)])


def _index_keys(index: IndexLayer, frame: Frame) -> NDArray[np.float32]:
    return frame.buffers[index.keys].view(np.float32).reshape(-1, index.size)


def _cache_slots(positions: NDArray[Any], frame: Frame) -> NDArray[Any]:
    blocks, offsets = _paged_places(positions, frame)
    return np.asarray(blocks * PAGE_TOKENS + offsets)


def _hadamard(heads: torch.Tensor, run: int) -> torch.Tensor:
    signs = 1.0 - 2.0 * (np.bitwise_count(np.arange(run)[:, None] & np.arange(run)) % 2)
    return (heads.reshape(-1, run) @ torch.from_numpy(signs * run**-0.5).to(heads)).reshape(heads.shape)


def _rope(heads: torch.Tensor, rope: Rope, frame: Frame) -> torch.Tensor:
    return _rotate(heads, frame.tensors[rope.angles], rope.neighbours)


def _rotate(heads: torch.Tensor, angles: torch.Tensor, neighbours: bool) -> torch.Tensor:
    (cosines, sines), end = angles[:, None].chunk(2, dim=-1), angles.shape[-1]
    first, second = (slice(0, end, 2), slice(1, end, 2)) if neighbours else (slice(end // 2), slice(end // 2, end))
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cosines - heads[..., second] * sines
    rotated[..., second] = heads[..., first] * sines + heads[..., second] * cosines
    return rotated


def _pages(buffer: Buffer, cache: KVLayer, frame: Frame) -> NDArray[np.uint8]:
    return frame.buffers[buffer].reshape(cache.pages, PAGE_TOKENS, cache.heads, -1)


def _places(cache: KVLayer, positions: NDArray[Any], frame: Frame) -> tuple[NDArray[Any], NDArray[Any]]:
    if cache.paged:
        return _paged_places(positions, frame)
    return positions // PAGE_TOKENS % cache.pages, positions % PAGE_TOKENS


def _paged_places(positions: NDArray[Any], frame: Frame) -> tuple[NDArray[Any], NDArray[Any]]:
    pages, offsets = np.divmod(positions, PAGE_TOKENS)
    return np.array(frame.span.block_table())[pages], offsets
