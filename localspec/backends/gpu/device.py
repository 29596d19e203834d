"""Runs each pass as one replay of a prepared list of launches, or as two under a grammar."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from localspec.backends.capacity import Capacities
from localspec.backends.device import NO_EXPERTS, Device, Download, ExpertCounts, LoadProgress, Stopwatch, WriteMasks
from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.capacity import card_capacity
from localspec.backends.gpu.expert_layers import Area, LayerMemory
from localspec.backends.gpu.layout import Layout, Pool
from localspec.backends.gpu.lowering import cut_at_verify
from localspec.backends.gpu.runtime.copy_stream import CopyStream
from localspec.backends.gpu.runtime.driver import Driver, Prepared
from localspec.backends.gpu.runtime.pass_queue import PassQueue
from localspec.backends.gpu.runtime.staging import HALF_BYTES, Staging
from localspec.backends.gpu.variants import Variants
from localspec.backends.placement import Placement
from localspec.gguf.reader import GgufTensor
from localspec.program.batch import Batch
from localspec.program.operands import Buffer, Region, WeightRows
from localspec.program.recorder import Program

Item = TypeVar("Item")


class WeightSink(Protocol):
    """Where packed weights go: a card's Staging, or else the host's memory."""

    def upload(self, address: int, size: int, fill: Callable[[NDArray[np.uint8]], object]) -> None: ...

    def write(self, address: int, values: NDArray[Any]) -> None: ...


def for_rows(by_most_rows: Mapping[int, Item], rows: int) -> Item:
    return by_most_rows[min(most for most in by_most_rows if most >= rows)]


class GpuDevice(Device):
    """Owns its driver. `threads` repack the weights."""

    asynchronous = True

    def __init__(self, driver: Driver, threads: int, variants: Variants, *, safe: bool = False) -> None:
        self.description = str(driver.card) + ", safe kernels" * safe + ", int8 prefill" * variants.int8_prefill
        self.threads, self.memory = threads, f"{driver.card.kind}:{driver.card.index}"
        self.driver, self.variants, self.safe, self._graphs = driver, variants, safe, variants.graphs and not safe
        self.stepped_down: Collection[str] = ()  # kernels that loading is to take from the safe build
        self._prepared: dict[Program, dict[int, Prepared]] = {}
        self._masked: dict[Program, dict[int, list[Prepared]]] = {}  # the same lists, cut at Verify
        self._copies: CopyStream | None = None

    def capacities(self, *, fast_link: bool = False) -> Capacities:
        name, free, units = self.memory, self.driver.free_bytes(), self.driver.card.compute_units
        return Capacities([card_capacity(name, self.description, free, units, self.variants, fast_link=fast_link)])

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        self.take_share(placement, 0)
        self.upload(placement.programs, progress)
        for program in self.layout.calls:
            self._prepare_lists(program)
        self.wait()

    def for_vision(self, placement: Placement) -> "GpuDevice":
        """A tower's launches are long, so graphs would gain nothing."""
        from localspec.backends.gpu.streaming import StreamedGpu  # which is one of these

        kind, variants = StreamedGpu if placement.streamed else GpuDevice, replace(self.variants, resident_experts=None)
        device = kind(self.driver.another_stream(), self.threads, replace(variants, graphs=False), safe=self.safe)
        device.stepped_down = self.stepped_down
        device.driver.set_manner("marked" if self.safe or self.stepped_down else "plain")
        return device

    def run(self, program: Program, batch: Batch) -> Stopwatch:
        with self.passing(program, batch) as stopwatch:
            self.driver.replay(for_rows(self._prepared[program], batch.rows))
        return stopwatch

    def run_masked(
        self, program: Program, batch: Batch, drafts: Sequence[Region], write_masks: WriteMasks
    ) -> Stopwatch:
        forward, verify = for_rows(self._masked[program], batch.rows)
        arrays = [self.queue_read(*region) for region in drafts]
        with self.staging.reading_ahead(), self.passing(program, batch) as stopwatch:
            self.driver.replay(forward)
        write_masks(arrays)
        with self.timing(stopwatch):
            self.driver.replay(verify)
        return stopwatch

    def take_share(self, placement: Placement, rank: int) -> None:
        """Of the experts, before `upload`."""
        if placement.resident_experts:
            self.variants = replace(self.variants, resident_experts=placement.resident_experts[rank])

    def lay_out(self, programs: Sequence[Program]) -> Layout:
        return Layout(programs, self.variants)

    def contents_of(self, tensor: GgufTensor) -> GgufTensor:
        """What loading uploads for a weight."""
        return tensor

    def upload(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        """All of loading but the launches."""
        self.layout = self.lay_out(programs)
        self.driver.load_kernels(self.safe, self.stepped_down)
        self._allocate()
        self._expert_counts = [each.data.cast("I") for each in self.layout.pinned_for(Area.COUNTS).values()]
        self._upload_weights(progress)

    def framed(self, calls: Sequence[Call]) -> list[Call]:
        """The launches as a pass. Each replay of one must be within `passing` or `timing`."""
        return self._passes.framed(calls)

    def prepare(self, calls: Sequence[Call], *, plain: bool = False) -> Prepared:
        return self.driver.prepare([self.layout.launch(call) for call in calls], self._graphs and not plain)

    @contextmanager
    def passing(self, program: Program, batch: Batch, first_exchange: int = 0) -> Iterator[Stopwatch]:
        """Writes the batch's table, for the pass that is replayed meanwhile, and times that."""
        batch.check(program.limits)
        # A rank that holds no paged layer has no room for the block tables, which come last.
        self.write(self.layout.batch, batch.table(program.limits, first_exchange)[: self.layout.batch.shape[0]])
        with self.timing(stopwatch := Stopwatch()):
            yield stopwatch

    @contextmanager
    def timing(self, stopwatch: Stopwatch) -> Iterator[None]:
        """The pass that is replayed meanwhile fetches the held writes, and its time is added to the stopwatch."""
        if self._passes.is_full:
            self.wait()
        self._passes.post(stopwatch)
        try:
            yield
        except BaseException:  # a pass that was not queued whole would leave each later one its predecessor's writes
            self.driver.drain()
            self._passes.restart()
            self._empty_expert_caches()
            raise

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        """A small write is held back for the next pass to fetch, unless a copy or a wait comes first."""
        rows = _checked(buffer, values, start)
        if self._passes.can_hold(address := self._row_address(buffer, start), rows.nbytes):
            self._passes.hold(address, rows.tobytes())
        else:
            self._upload_held()
            self.staging.write(address, rows)

    def read_many(self, regions: Sequence[Region]) -> list[NDArray[Any]]:
        arrays = [self.queue_read(*region) for region in regions]
        self.wait()
        return arrays

    def queue_read(self, buffer: Buffer, start: int, count: int | None) -> NDArray[Any]:
        """The array is filled by the next wait."""
        out = _array_for(buffer, start, count)
        self._upload_held()
        self.staging.queue_read(self._row_address(buffer, start), out)
        return out

    def open_copy_stream(self, staging_bytes: int) -> None:
        self._copies = CopyStream(self.driver, staging_bytes)

    def copy_to_host(self, regions: Sequence[Region]) -> Download:
        assert self._copies
        transfers = [(self._row_address(buffer, start), _array_for(buffer, start, n)) for buffer, start, n in regions]
        wait = self._copies.download(transfers)

        def download() -> list[NDArray[Any]]:
            wait()
            return [array for _, array in transfers]

        return download

    def copy_from_host(self, regions: Sequence[Region], arrays: Sequence[NDArray[Any]]) -> None:
        assert self._copies
        pairs = zip(regions, arrays, strict=True)
        self._copies.upload([(self._row_address(to, at), _checked(to, values, at)) for (to, at, _), values in pairs])

    def join_copies(self) -> None:
        if self._copies:
            self._copies.join()

    def arithmetic(self, *, drafting: bool = False) -> object:
        card, kernels = self.driver.card, self.driver.kernels_digest()
        return [card.architecture, card.compute_units, kernels, sorted(self.stepped_down), self.variants.of_kernels()]

    def expert_counts(self) -> ExpertCounts:
        hits, misses, draft_misses = NO_EXPERTS
        for layer in self._expert_counts:
            hits, misses, draft_misses = hits + layer[0], misses + layer[1], draft_misses + layer[2]
        return ExpertCounts(hits, misses, draft_misses)

    def wait(self) -> None:
        self._upload_held()
        self.join_copies()
        self.staging.wait()
        self.note_copies_done()

    def note_copies_done(self) -> None:
        """The host has waited for the card, after `join_copies`."""
        if self._copies:
            self._copies.note_idle()

    def close(self) -> None:
        self.driver.close()

    def _allocate(self) -> None:
        self.layout.allocate(self.driver)
        self._passes = PassQueue(self.driver)
        self.staging = Staging(self.driver, self._passes.note_idle)

    def _prepare_lists(self, program: Program) -> None:
        lists = self.layout.calls[program].items()
        self._prepared[program] = {rows: self.prepare(self.framed(calls)) for rows, calls in lists if calls}
        if program.verifies:
            self._masked[program] = {
                rows: [self.prepare(self.framed(part)) for part in cut_at_verify(calls)] for rows, calls in lists
            }

    def _row_address(self, buffer: Buffer, row: int) -> int:
        return self.layout.address_of(buffer) + row * (buffer.size_bytes // buffer.shape[0])

    def _empty_expert_caches(self) -> None:
        """A pass that is cut short may have given an expert a slot, and not fetched it."""
        buffers = self.layout.buffers
        for key, size in buffers.sizes.items():
            if isinstance(key, LayerMemory) and key.area is Area.STATE:
                self.driver.zero(buffers.addresses[key], size)

    def _upload_held(self) -> None:
        for address, data in self._passes.take_held():
            self.staging.write(address, np.frombuffer(data, np.uint8))

    def _upload_weights(self, progress: LoadProgress) -> None:
        records, done = self.layout.pinned_for(Area.RECORDS), sum(self.layout.weights.sizes.values())
        total = done + sum(array.size for array in records.values())
        with closing(packing.Packer(self.threads)) as packer:
            self._pack_weights(packer, self.layout.weights, self.staging, lambda packed: progress(packed, total))
            for layer, array in records.items():
                for source, start in zip(layer.matrices, layer.starts, strict=False):
                    parts = array.reshape(layer.experts, -1)[:, start:]  # [expert, from this matrix on]
                    for piece in packing.pieces(replace(source, tensor=self.contents_of(source.tensor)), HALF_BYTES):
                        first = piece.offset % packing.expert_bytes(source)
                        packer.pack(piece, parts[piece.expert, first : first + piece.size_bytes])
                    progress(done + layer.experts * start, total)
                done += array.size
        progress(total, total)

    def _pack_weights(
        self, packer: packing.Packer, pool: Pool, sink: WeightSink, progress: Callable[[int], None]
    ) -> None:
        done = 0
        for key, size in pool.sizes.items():
            address = pool.addresses[key]
            if isinstance(key, WeightRows):
                for piece in packing.pieces(replace(key, tensor=self.contents_of(key.tensor)), HALF_BYTES):
                    sink.upload(address + piece.offset, piece.size_bytes, functools.partial(packer.pack, piece))
                    progress(done + piece.offset)
            elif isinstance(key, GgufTensor):
                table = self.contents_of(key)
                for start in range(0, size, HALF_BYTES):
                    sink.write(address + start, table.read(start, start + HALF_BYTES))
                    progress(done + start)
            else:
                sink.write(address, self.layout.constants[key])
            done += size


def _array_for(buffer: Buffer, start: int, count: int | None) -> NDArray[Any]:
    return np.empty((len(range(buffer.shape[0])[start:][:count]), *buffer.shape[1:]), buffer.dtype)


def _checked(buffer: Buffer, values: NDArray[Any], start: int) -> NDArray[Any]:
    rows = np.asarray(values, buffer.dtype)
    if rows.shape[1:] != buffer.shape[1:] or not 0 <= start <= buffer.shape[0] - len(rows):
        raise ValueError(f"{rows.shape} at {start} is outside {buffer}")
    return rows
