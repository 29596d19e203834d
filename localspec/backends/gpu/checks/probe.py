"""Runs the probe kernel, and compares each primitive with NumPy."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.gpu.runtime.driver import Driver, Launch

# As in kernels/gpu/probe.h.
_THREADS, _RESULTS, _GRID = 64, 64, (3, 2, 2)
_GROUPS = _GRID[0] * _GRID[1] * _GRID[2]
_ULP = 2.0**-23


@dataclass(frozen=True)
class _Expected:
    name: str
    values: NDArray[Any]  # [threads], or [groups][threads]
    tolerance: NDArray[Any] | None = None  # absolute, of an f32; None asks for these very bits


class _Operands:
    """Short significands keep the sums of products exact, whatever their order."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.halves = (random.integers(-255, 256, (3, _THREADS, 8)) / 32).astype(np.float16)
        self.words = random.integers(0, 1 << 32, (3, _THREADS, 2), np.uint32)
        self.words[2] = random.choice([*range(8), 0x0C], (_THREADS, 8)).astype(np.uint8).view(np.uint32)
        self.words[0, 31, 0] >>= 1  # so that leading_zeros meets a zero
        ranges = ((0.05, 9), (-9, 9), (-0.5, 0.5))
        self.floats = np.array([random.uniform(low, high, _THREADS) for low, high in ranges], np.float32)
        self.floats[0, :2] = 1 + 2.0**-11, 1 + 3 * 2.0**-11  # ties for pack_halves
        self.floats[1, :5] = 0.5, 1.5, -2.5, 3e-6, -3e-8  # ties for round_even, and subnormal halves
        self.floats[2, :5] = -0.5, -0.25, 0, 0.25, 0.5


def wrong_primitives(driver: Driver, graph: bool) -> list[str]:
    """The names of the primitives whose results are wrong, in the build that is loaded."""
    operands = _Operands()
    totals, results = _run(driver, operands, graph)
    wrong, row = [], 0
    with np.errstate(invalid="ignore"):
        for expected in _expectations(operands):
            rows = expected.values.itemsize // 4 if expected.tolerance is None else 1
            got = np.ascontiguousarray(results[:, row : row + rows].transpose(0, 2, 1))
            row += rows
            if expected.tolerance is None:
                right = got.view(expected.values.dtype)[..., 0] == expected.values
            else:
                right = np.abs(got.view(np.float32)[..., 0] - expected.values) <= expected.tolerance
            if not right.all():
                wrong.append(expected.name)
    word = operands.words[0, :, 0].astype(np.uint64)
    total, most = int(word.sum()) * _GROUPS, int(word.max())
    if totals != (total << 20, most << 20, total % (1 << 32), most):
        wrong.append("atomics in global memory")
    return list(dict.fromkeys(wrong))


def _run(driver: Driver, operands: _Operands, graph: bool) -> tuple[tuple[int, ...], NDArray[np.uint32]]:
    totals = struct.Struct("2Q2I8x")
    inputs = np.concatenate(
        [each.view(np.uint8).ravel() for each in (operands.halves, operands.words, operands.floats)]
    )
    output_bytes = totals.size + _GROUPS * _RESULTS * _THREADS * 4
    staging = driver.allocate_pinned(inputs.size + output_bytes)
    sent, received = staging[: inputs.size], staging[inputs.size :]
    sent[:] = inputs
    halves = driver.allocate(staging.size)
    words, outputs = halves + operands.halves.nbytes, halves + inputs.size
    floats = driver.device_address(sent[-operands.floats.nbytes :])  # read from the host's memory
    arguments = struct.pack("5Q", halves, words, floats, outputs, outputs + totals.size)
    prepared = driver.prepare([Launch("probe", _GRID, _THREADS, arguments)], graph)
    driver.upload(halves, sent)
    driver.zero(outputs, output_bytes)
    driver.replay(prepared)
    driver.download(received, outputs)
    driver.release(prepared)
    driver.synchronize()
    results = received[totals.size :].view(np.uint32).reshape(_GROUPS, _RESULTS, _THREADS)
    return totals.unpack(received[: totals.size].tobytes()), results


def _expectations(operands: _Operands) -> Iterator[_Expected]:
    yield from _of_words(operands.words)
    tiles = (("wmma_f16", operands.halves, np.float32), ("wmma_i8", operands.words.view(np.int8), np.int32))
    for name, elements, sum_type in tiles:
        # From [wave][half of k][row or column][e] to [wave][half of the rows][column][e].
        a, b = (each.astype(np.float64).reshape(-1, 2, 16, 8) for each in elements[:2])
        sums = np.einsum("whre,whce->wrc", a, b).reshape(-1, 2, 8, 16).transpose(0, 1, 3, 2).reshape(_THREADS, 8)
        for e in range(8):
            yield _Expected(name, (sums[:, e] + e + np.arange(_THREADS)).astype(sum_type))
    a, b, c = operands.halves[:, :, :2].astype(np.float64)
    for name, pairs in (("halves_add", a + b), ("halves_mul", a * b), ("halves_fma", a * b + c)):
        yield _Expected(name, _packed(pairs))
    yield _Expected("low_half", a[:, 0].astype(np.float32))
    yield _Expected("high_half", a[:, 1].astype(np.float32))
    yield from _of_floats(*operands.floats)


def _of_words(words: NDArray[np.uint32]) -> Iterator[_Expected]:
    def exactly(name: str, values: Any, word_type: type = np.uint32) -> _Expected:
        return _Expected(name, np.asarray(values).astype(word_type))

    thread, word = np.arange(_THREADS), words[0, :, 0].astype(np.int64)
    z, y, x = np.indices(_GRID[::-1]).reshape(3, -1, 1)
    yield exactly("thread_id", thread | thread % 32 << 8 | thread // 32 << 16)
    yield exactly("group_x", x | y << 8 | z << 16 | _GRID[0] << 24)
    for mask in (1, 2, 4, 8, 16):
        yield exactly(f"lane_xor<{mask}>", word[thread ^ mask])
    yield exactly("lane_read", word[thread & 32 | word & 31])
    yield exactly("ballot", ((word & 1) << thread % 32).reshape(-1, 32).sum(1).repeat(32))
    yield exactly("wave_barrier", word[thread ^ 31])
    yield exactly("barrier", word[thread ^ 63])
    for shift, word_type in ((0, np.uint32), (20, np.uint64)):
        yield exactly("atomic_add", word.sum() << shift, word_type)
        yield exactly("atomic_max", word.max() << shift, word_type)
    flat = words.ravel()
    yield exactly("load_streaming", flat.view(np.uint8)[thread].astype(np.uint32) << 16 | flat.view(np.uint16)[thread])
    sources = np.pad(words[0].view(np.uint8), ((0, 0), (0, 8)))
    picked = np.take_along_axis(sources, words[2].view(np.uint8)[:, :4], 1)
    yield exactly("byte_permute", np.ascontiguousarray(picked).view(np.uint32)[:, 0])
    zeros = np.array([32 - int(each).bit_length() for each in word >> thread % 32])
    yield exactly("count_bits or leading_zeros", np.bitwise_count(word) | zeros << 8)


def _of_floats(positive: NDArray[Any], signed: NDArray[Any], turns: NDArray[Any]) -> Iterator[_Expected]:
    def within(name: str, values: NDArray[Any], ulps: float) -> _Expected:
        return _Expected(name, values, np.abs(values) * ulps * _ULP)

    wide_positive, wide_signed, wide_turns = (each.astype(np.float64) for each in (positive, signed, turns))
    yield _Expected("pack_halves", _packed(np.stack([positive, signed], 1)))
    yield _Expected("multiply_add", (wide_positive * wide_signed + wide_turns).astype(np.float32))
    yield _Expected("a product and a sum that must not fuse", positive * signed + turns)
    yield _Expected("maximum", np.maximum(signed, turns))
    yield _Expected("minimum", np.minimum(signed, turns))
    yield _Expected("absolute", np.abs(signed))
    yield within("fast_exp2", np.exp2(wide_signed), 4)
    yield _Expected("fast_log2", np.log2(wide_positive), np.maximum(np.abs(np.log2(wide_positive)), 1) * 4 * _ULP)
    yield within("fast_rsqrt", wide_positive**-0.5, 4)
    yield within("reciprocal", 1 / wide_positive, 4)
    yield _Expected("square_root", np.sqrt(positive))
    yield _Expected("division", signed / positive)
    yield _Expected("round_even", np.rint(signed))
    for name, function in (("sine_of_turns", np.sin), ("cosine_of_turns", np.cos)):
        yield _Expected(name, function(2 * np.pi * wide_turns), np.array(3e-7))
    yield _Expected("round_even of a double", np.rint(wide_signed))
    yield _Expected("arithmetic on doubles", wide_signed / wide_positive * wide_turns + wide_signed)


def _packed(pairs: NDArray[Any]) -> NDArray[np.uint32]:
    return np.ascontiguousarray(pairs, np.float16).view(np.uint32)[:, 0]
