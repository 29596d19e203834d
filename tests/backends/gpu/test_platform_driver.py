"""The driver, under both vendors' names, against the emulator."""

import gc
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.emulator import PLANTED, PROBE_ALONE

from localspec.backends.gpu.checks.probe import wrong_primitives
from localspec.backends.gpu.runtime import cards, cuda
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.driver import ALIGNMENT, Launch, OutOfMemoryError
from localspec.errors import LocalspecError


@pytest.fixture(params=["hip", "cuda"])
def kind(request, emulator, monkeypatch, tmp_path):
    emulator.set_cards("gfx1201:64", "gfx1201:32", "sm_90:64", "sm_90:32")
    emulator.set_source(PLANTED)
    monkeypatch.setattr(cards, "missing_compiler", lambda _: None)
    monkeypatch.setattr(cuda, "compiled_kernels", lambda _, safe: tmp_path / ("safe" if safe else "fast"))
    return request.param


@pytest.fixture
def driver(kind):
    with open_driver(kind, 0) as opened:
        opened.load_kernels(safe=False)
        yield opened


def launch(kernel, address, count=0, threads=128):
    return Launch(kernel, (1, 1, 1), threads, struct.pack("Qii", address, count, 0))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("graph", [False, True])
def test_every_primitive_matches_numpy(emulator, kind, safe, graph):
    emulator.set_source(PROBE_ALONE)
    with open_driver(kind, 0) as driver:
        driver.load_kernels(safe)
        assert wrong_primitives(driver, graph) == []


def test_the_probe_names_a_wrong_primitive(emulator, tmp_path):
    source = tmp_path / "broken.hip"
    source.write_text('#include "primitives.h"\n#define wmma_f16(a, b, c) wmma_f16(b, a, c)\n#include "probe.h"\n')
    emulator.set_source(source)
    with open_driver("hip", 0) as driver:
        driver.load_kernels(safe=False)
        assert wrong_primitives(driver, graph=False) == ["wmma_f16"]


@pytest.mark.parametrize("graph", [False, True])
def test_launches_replay_in_order_without_allocating_or_waiting(emulator, driver, graph):
    address, words = driver.allocate(512), driver.allocate_pinned(512).view(np.uint32)
    words[:] = range(128)
    launches = [launch("reverse", address), launch("load", address, 5, threads=32)]
    prepared = driver.prepare(launches, graph)
    before = emulator.counters
    driver.upload(address, words)
    for _ in range(2):
        driver.replay(prepared)
    driver.download(words, address)
    driver.release(prepared)
    driver.synchronize()
    assert words.tolist() == [5, *range(1, 127), 122]
    after = emulator.counters
    assert (after.launches, after.graph_launches, after.waits) == (4, 2 * graph, 1)
    assert after.allocations == before.allocations
    with pytest.raises(ValueError, match="released"):
        driver.replay(prepared)


def test_allocations_are_aligned_even_if_the_runtimes_are_not(emulator, driver):
    assert driver.allocate(1) % ALIGNMENT == 0
    assert driver.free_bytes() == driver.card.total_bytes - ALIGNMENT
    emulator.misalign_allocations()
    address = driver.allocate(ALIGNMENT + 1)
    assert address % ALIGNMENT == 0
    driver.zero(address, 2 * ALIGNMENT)
    driver.synchronize()


@pytest.mark.parametrize("size", [25 << 20, 1 << 64])
def test_out_of_memory_says_how_much_and_what_to_do(driver, size):
    driver.allocate(40 << 20)
    with pytest.raises(OutOfMemoryError, match=r"MiB more are needed, and 24 MiB of 64 MiB are free.\n.*\(-c\)"):
        driver.allocate(size)
    with pytest.raises(OutOfMemoryError, match="cannot pin"):
        driver.allocate_pinned(1 << 50)
    driver.allocate(24 << 20)


@pytest.mark.parametrize("graph", [False, True])
def test_a_failed_launch_names_its_kernel_and_leaves_the_stream_usable(emulator, driver, graph):
    address = driver.allocate(512)
    emulator.fail_launches_of("swap_neighbours")
    launches = [launch(kernel, address) for kernel in ("reverse", "swap_neighbours", "reverse_twice")]
    with pytest.raises(LocalspecError, match=r"launch the kernel swap_neighbours: too many resources.*\n.*safe"):
        driver.replay(driver.prepare(launches, graph))
    driver.zero(address, 512)
    driver.synchronize()


def test_malformed_requests_are_refused(driver):
    address, pinned = driver.allocate(512), driver.allocate_pinned(64)
    with pytest.raises(LocalspecError, match="lack nonesuch"):
        driver.prepare([launch("nonesuch", address)], graph=False)
    for grid, threads in (((0, 1, 1), 32), ((1, 65536, 1), 32), ((1 << 27, 1, 1), 32), ((1, 1, 1), 48)):
        with pytest.raises(ValueError, match="cannot be launched"):
            driver.prepare([Launch("store", grid, threads, bytes(16))], graph=False)
    for wrong in (Launch("store", (1, 1, 1), 32, bytes(8)), launch("store", address, threads=64)):
        with pytest.raises(LocalspecError, match="launch the kernel store: it takes"):
            driver.prepare([wrong], graph=True)
    for array in (np.zeros(64, np.uint8), pinned[::2]):
        with pytest.raises(ValueError, match="pinned"):
            driver.upload(address, array)
    with pytest.raises(LocalspecError, match="overruns"):
        driver.download(pinned, address + ALIGNMENT - 63)


def test_events_time_the_work_between_them(driver):
    first, second = driver.new_event(), driver.new_event()
    driver.record(first)
    driver.zero(driver.allocate(1 << 20), 1 << 20)
    driver.record(second)
    driver.wait(first)
    with pytest.raises(LocalspecError, match="has not happened"):
        driver.seconds_between(first, second)
    driver.wait(second)
    assert driver.seconds_between(first, second) > 0


def test_closing_frees_everything_even_after_a_fault(emulator, kind):
    gc.collect()
    before = emulator.counters
    driver = open_driver(kind, 0)
    driver.load_kernels(safe=False)
    kept = driver.allocate_pinned(100)[50:]
    driver.allocate_pinned(1000)
    driver.new_event()
    driver.replay(driver.prepare([launch("store", driver.allocate(1), -1, threads=32)], graph=True))
    with pytest.raises(LocalspecError, match="overrun"):
        driver.synchronize()
    for _ in range(2):
        driver.close()
    kept[:] = 1
    after = emulator.counters
    assert (after.device_bytes, after.handles) == (before.device_bytes, before.handles)
    assert after.pinned_bytes == before.pinned_bytes + 100
    del kept
    assert emulator.counters.pinned_bytes == before.pinned_bytes
    with pytest.raises(ValueError, match="closed"):
        driver.allocate(1)


def test_each_driver_keeps_to_its_card_from_any_thread(kind):
    with open_driver(kind, 0) as first, open_driver(kind, 1) as second, ThreadPoolExecutor(1) as other_thread:
        first.allocate(1 << 20)
        other_thread.submit(second.allocate, 2 << 20).result()
        assert [each.free_bytes() >> 20 for each in (first, second, first)] == [63, 30, 63]


def test_the_counters_include_subprocesses(emulator):
    code = "from localspec.backends.gpu.runtime.cards import open_driver; open_driver('hip', None).allocate(1)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert emulator.counters.allocations == 1
