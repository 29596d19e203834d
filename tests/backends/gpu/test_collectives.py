"""What crosses the bus between emulator cards: its precision, its range and its size."""

import numpy as np
import pytest
from support.cards import GuardedGpu
from support.gpu_arithmetic import on_the_bus
from support.passes import as_tensor, same_bits

from localspec.backends.gpu import lowering
from localspec.backends.gpu.lowering import collectives
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.placement import Placement
from localspec.program import ops
from localspec.program.batch import Batch, Span
from localspec.program.operands import Matrix, Ring, RMSNorm, Tensor
from localspec.program.parallel.sharding import Shard
from localspec.program.parallel.shards import Shards
from localspec.program.recorder import PassKind, Program

ROWS, WIDTH = 40, 203  # which no piece divides
each_precision = pytest.mark.parametrize(("int8", "bits"), [(False, 15), (True, 10)])


@pytest.fixture
def exchange(emulator, monkeypatch):
    """Runs one collective on each rank's rows, in passes of `cut` rows, and returns what all ranks agree on."""
    emulator.set_cards(*["gfx1201:32624"] * 4)
    monkeypatch.setattr(collectives, "_MOST_GROUPS", 1)  # so that each wave has several packets
    pairs = []

    def run(collective, inputs, residual, *, int8=False, transport="host", cut=ROWS, matrix=None):
        rings = [Ring.of("rows", ROWS, each.shape[1]) for each in inputs]
        added, results = (Ring.of(name, ROWS, residual.shape[1]) for name in ("added", "results"))
        programs = []
        for rank, ring in enumerate(rings):
            x, add_to, out = Tensor(ring.width), Tensor(added.width), Tensor(results.width)
            loads = ops.LoadHidden(ring, 0, x), ops.LoadHidden(added, 0, add_to)
            own = [*loads, collective(Shard(rank, len(inputs)), x, add_to, out)]
            if matrix:
                norm = RMSNorm(np.linspace(0.5, 2, out.width, dtype=np.float32), 0)
                own.append(ops.Project(out, norm, (matrix,), None, False, False, out := Tensor(results.width)))
            kind = PassKind.DECODE if matrix else PassKind.PREFILL
            programs.append(Program((*own, ops.SaveHidden(out, None, results, 0)), ROWS, kind))
        cards = [GuardedGpu(rank, int8_prefill=int8) for rank in range(len(inputs))]
        pairs.append(pair := Cluster(cards, transport=transport))
        shards = Shards([{programs[0]: own} for own in programs])
        pair.load(Placement(pair.capacities(), "tensor", shards), lambda *_: None)
        for ring, values in zip((*rings, added), (*inputs, residual), strict=True):
            pair.write(ring.buffer, values)
        for first in range(0, ROWS, cut):
            pair.run(programs[0], Batch(Span(first, min(cut, ROWS - first))))
        pair.wait()
        first, *others = (card.read(results.buffer) for card in pair.cards)
        assert all(np.array_equal(first, other, equal_nan=True) for other in others)
        return first

    yield run
    for pair in pairs:
        pair.close()


def rows_of_every_size(seed, width=WIDTH):
    """Far beyond the range of f16, both ways."""
    scales = np.logspace(-30, 37, ROWS)[:, None]
    return (np.random.default_rng(seed).standard_normal((ROWS, width)) * scales).astype(np.float32)


@each_precision
def test_an_all_reduce_keeps_its_bits_at_any_size_however_it_is_cut(exchange, int8, bits):
    *inputs, residual = map(rows_of_every_size, range(3))
    summed = exchange(ops.AllReduce, inputs, residual, int8=int8)
    error = abs(summed - np.sum([*inputs, residual], 0, np.float64)) / np.max(np.abs(inputs), (0, 2))[:, None]
    assert 2.0 ** -(bits + 1) < error.max() < 2.0 ** (2 - bits)  # half a step from each rank
    assert np.array_equal(summed, sum(on_the_bus(each, bits) for each in inputs).numpy() + residual)
    for transport, cut in (("fast", 7), ("safe", 33)):
        again = exchange(ops.AllReduce, inputs, residual, int8=int8, transport=transport, cut=cut)
        assert again.tobytes() == summed.tobytes()


@each_precision
@pytest.mark.parametrize(("world", "width"), [(3, WIDTH), (4, WIDTH), (4, 400)])
def test_more_ranks_sum_in_rank_order_and_round_once_more(exchange, int8, bits, world, width):
    *inputs, residual = (rows_of_every_size(seed, width) / 4 for seed in range(world + 1))
    summed = exchange(ops.AllReduce, inputs, residual, int8=int8)
    scatter, _ = collectives.exchanges(ops.AllReduce(Shard(0, world), Tensor(width), None, Tensor(width)), ROWS)
    for own in (slice(first, first + count) for first, count in scatter.sent):
        total = sum(on_the_bus(each[:, own], bits) for each in inputs)
        assert np.array_equal(summed[:, own], on_the_bus(total, bits).numpy() + residual[:, own])
    for transport, cut in (("fast", 7), ("safe", 33), ("relay", 13)):
        again = exchange(ops.AllReduce, inputs, residual, int8=int8, transport=transport, cut=cut)
        assert again.tobytes() == summed.tobytes()


@each_precision
def test_the_residual_is_not_rounded_and_nothing_wraps_or_hides_a_nan(exchange, int8, bits):
    inputs, residual = np.zeros((2, ROWS, WIDTH), np.float32), rows_of_every_size(0)
    most = np.finfo(np.float32).max
    inputs[0, 0, :2], inputs[0, 1, 5], inputs[1, 2, 7] = (most, -most), np.nan, np.inf
    summed = exchange(ops.AllReduce, inputs, residual, int8=int8)
    np.testing.assert_allclose(summed[0, :2], (most, -most), rtol=2.0 ** (1 - bits))
    assert np.isnan(summed[[1, 2], [5, 7]]).all() and summed[3:].tobytes() == residual[3:].tobytes()


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize("widths", [(WIDTH, 64), (5, WIDTH, 64, 130)])
def test_an_all_gather_of_unequal_parts_is_exact_if_it_must_be(exchange, precise, widths):
    def gather(shard, x, _, out):
        return ops.AllGather(shard, x, widths, last_row=False, precise=precise, out=out)

    whole = np.hstack(inputs := [rows_of_every_size(width, width) for width in widths])
    error = abs(exchange(gather, inputs, whole) - whole) / abs(whole).max(1, keepdims=True)
    assert error.max() == 0 if precise else 0 < error.max() < 2.0**-14


@pytest.mark.parametrize(("transport", "cut", "world"), [("fast", 13, 2), ("safe", ROWS, 2), ("fast", ROWS, 3)])
def test_an_all_reduce_converts_the_next_gemvs_rows_as_a_launch_of_their_own_would(
    exchange, monkeypatch, transport, cut, world
):
    rng, width, kernels = np.random.default_rng(0), 64 * (world + 1), []
    *inputs, residual = (rng.standard_normal((world + 1, ROWS, width)) * np.logspace(-9, 9, ROWS)[:, None]).astype(
        np.float32
    )
    matrix, fuse = Matrix(as_tensor(rng.standard_normal((width, width)))), lowering.fusing_conversions

    def results(fusing):
        def noting(calls, read_once):
            calls = fuse(calls, read_once) if fusing else calls
            kernels[:] = [call.kernel for call in calls]
            return calls

        monkeypatch.setattr(lowering, "fusing_conversions", noting)
        products = exchange(ops.AllReduce, inputs, residual, transport=transport, cut=cut, matrix=matrix)
        assert ("prepare_gemv" in kernels) != fusing
        return products

    assert same_bits(results(True), results(False))


def test_a_value_takes_little_more_than_two_bytes_with_its_checksum():
    op = ops.AllReduce(Shard(0, 2), Tensor(5120), None, Tensor(5120))
    sizes = [
        collectives.exchanges(op, 1024, int8=int8)[0].payload_bytes(1024) / (1024 * 5120) for int8 in (False, True)
    ]
    assert sizes == pytest.approx([2 * 32 / 31, 4 / 3 * 32 / 31], rel=1e-3)
