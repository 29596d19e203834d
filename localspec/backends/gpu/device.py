"""Runs each pass as one replay of a prepared list of launches."""

import functools
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device, LoadProgress, Stopwatch
from localspec.backends.gpu import packing
from localspec.backends.gpu.driver import Driver, Event, OutOfMemoryError, Prepared
from localspec.backends.gpu.layout import SPAN, Layout
from localspec.backends.gpu.staging import HALF_BYTES, Staging
from localspec.files.gguf_file import GgufTensor
from localspec.program.operands import Buffer, WeightRows
from localspec.program.recorder import Program
from localspec.program.round_state import Span

PREFILL_ROWS = 512
_MOST_QUEUED_PASSES = 64


class GpuDevice(Device):
    """Owns its driver. `threads` repack the weights."""

    prefill_rows = PREFILL_ROWS
    exact_prefill = False

    def __init__(self, driver: Driver, threads: int, *, safe: bool = False, graphs: bool = True) -> None:
        self.description = str(driver.card) + (", safe kernels" if safe else "")
        self.threads = threads
        self._driver, self._safe, self._graphs = driver, safe, graphs and not safe
        self._prepared: dict[Program, dict[int, Prepared]] = {}  # by the most rows, fewest first
        self._queued: list[Stopwatch] = []
        self._events: list[tuple[Event, Event]] = []  # before and after each queued pass

    def memory_left(self, programs: Sequence[Program]) -> int:
        return self._driver.free_bytes() - self._lay_out(programs).size_bytes

    def load(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        self._layout = layout = self._lay_out(programs)
        driver = self._driver
        driver.load_kernels(self._safe)
        if layout.size_bytes > (free := driver.free_bytes()):
            raise OutOfMemoryError(
                f"Not enough memory on {driver.card}: the weights need {layout.weights.size_bytes / 1e9:,.2f} GB and "
                f"the cache {(layout.size_bytes - layout.weights.size_bytes) / 1e9:,.2f} GB, but {free / 1e9:,.2f} GB "
                "is free.\nUse a smaller context (-c), -ctk q8_0 -ctv q8_0, a smaller file or fewer drafters."
            )
        layout.allocate(driver)
        self._staging = Staging(driver, self._take_times)
        self._events = [(driver.new_event(), driver.new_event()) for _ in range(_MOST_QUEUED_PASSES)]
        self._upload_weights(progress)
        for program, lists in layout.calls.items():
            self._prepared[program] = {
                rows: driver.prepare([layout.launch(call) for call in calls], self._graphs)
                for rows, calls in lists.items()
                if calls
            }
        self.wait()

    def run(self, program: Program, span: Span) -> Stopwatch:
        if not span.fits(program.max_rows):
            raise ValueError(f"{span} is outside a program of {program.max_rows} rows")
        if len(self._queued) == _MOST_QUEUED_PASSES:
            self.wait()
        before, after = self._events[len(self._queued)]
        self.write(SPAN, np.array(astuple(span)))
        self._driver.record(before)
        self._driver.replay(next(each for rows, each in self._prepared[program].items() if rows >= span.rows))
        self._driver.record(after)
        self._queued.append(Stopwatch())
        return self._queued[-1]

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        rows = np.asarray(values, buffer.dtype)
        if rows.shape[1:] != buffer.shape[1:] or not 0 <= start <= buffer.shape[0] - len(rows):
            raise ValueError(f"{rows.shape} at {start} is outside {buffer}")
        self._staging.write(self._row_address(buffer, start), rows)

    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        out = np.empty((len(range(buffer.shape[0])[start:][:count]), *buffer.shape[1:]), buffer.dtype)
        self._staging.read(self._row_address(buffer, start), out)
        return out

    def wait(self) -> None:
        self._staging.wait()

    def close(self) -> None:
        self._driver.close()

    def _lay_out(self, programs: Sequence[Program]) -> Layout:
        return Layout(programs)

    def _row_address(self, buffer: Buffer, row: int) -> int:
        return self._layout.address_of(buffer) + row * (buffer.size_bytes // buffer.shape[0])

    def _take_times(self) -> None:
        for stopwatch, events in zip(self._queued, self._events, strict=False):
            stopwatch.seconds = self._driver.seconds_between(*events)
        self._queued.clear()

    def _upload_weights(self, progress: LoadProgress) -> None:
        pool, packer = self._layout.weights, packing.Packer(self.threads)
        done, total = 0, sum(pool.sizes.values())
        try:
            for key, size in pool.sizes.items():
                address = pool.addresses[key]
                if isinstance(key, WeightRows):
                    for piece in packing.pieces(key, HALF_BYTES):
                        fill = functools.partial(packer.pack, piece)
                        self._staging.upload(address + piece.offset, piece.size_bytes, fill)
                        progress(done + piece.offset, total)
                elif isinstance(key, GgufTensor):
                    for start in range(0, size, HALF_BYTES):
                        self._staging.write(address + start, key.data[start : start + HALF_BYTES])
                        key.release(start, start + HALF_BYTES)
                        progress(done + start, total)
                else:
                    self._staging.write(address, self._layout.constants[key])
                done += size
            progress(total, total)
        finally:
            packer.close()
