"""The emulator is the evidence for every kernel, so planted bugs show that it catches what it claims to."""

import struct

import numpy as np
import pytest
from support.emulator import PLANTED

from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.driver import ALIGNMENT, Launch
from localspec.errors import LocalspecError

POISON = 0x7FFF7FFF
WORDS = ALIGNMENT // 4


class Bench:
    """One block of device memory, and the planted kernels to run on it."""

    def __init__(self, driver):
        self.driver = driver
        self.address = driver.allocate(ALIGNMENT)
        self.staging = driver.allocate_pinned(2048).view(np.uint32)

    def run(self, kernel, words=(), threads=32, groups=1, count=0, bug=0):
        self.staging[: len(words)] = words
        self.driver.upload(self.address, self.staging[: len(words)])
        launch = Launch(kernel, (groups, 1, 1), threads, struct.pack("Qii", self.address, count, bug))
        self.driver.replay(self.driver.prepare([launch], graph=False))
        return self.read()

    def read(self):
        self.driver.download(self.staging, self.address)
        self.driver.synchronize()
        return self.staging.copy()


@pytest.fixture
def bench(emulator):
    emulator.set_source(PLANTED)
    with open_driver("hip", 0) as driver:
        driver.load_kernels(safe=False)
        yield Bench(driver)


@pytest.mark.parametrize(
    ("kernel", "order"),
    [("reverse", np.arange(128)[::-1]), ("swap_neighbours", np.arange(128) ^ 1), ("reverse_twice", np.arange(128))],
)
def test_a_missing_barrier_gives_wrong_values_with_every_seed(emulator, bench, kernel, order):
    for seed in range(8):
        emulator.set_seed(seed)
        words = np.arange(128) + 1000 * seed
        assert (bench.run(kernel, words, threads=128)[:128] == words[order]).all()
        assert (bench.run(kernel, words, threads=128, bug=1)[:128] != words[order]).any()


def test_the_seed_changes_the_order_of_workgroups_and_of_waves(emulator, bench):
    last_groups, early_waves = set(), set()
    for seed in range(24):
        emulator.set_seed(seed)
        last_groups.add(bench.run("store", groups=3)[0])
        early_waves.add(tuple(bench.run("reverse", range(128), threads=128, bug=1)[:128:32] == POISON))
    assert last_groups == {0, 1, 2}
    assert len(early_waves) == 4


@pytest.mark.parametrize("kernel", ["store", "load"])
@pytest.mark.parametrize("index", [-1, WORDS, WORDS + 1_000_000])
def test_an_overrun_faults_and_names_the_place(bench, kernel, index):
    bench.run(kernel, count=WORDS - 1)
    with pytest.raises(LocalspecError, match=rf"{kernel}, workgroup \(0, 0, 0\), thread 0: .* byte {4 * index} of"):
        bench.run(kernel, count=index)


@pytest.mark.parametrize("index", [-1, 30, 32, 1000])
def test_an_overrun_of_lds_faults(bench, index):
    assert bench.run("store_to_lds", count=0)[0] == 1
    assert bench.run("store_to_lds", count=29)[0] == POISON
    with pytest.raises(LocalspecError, match="overrun of the LDS array small"):
        bench.run("store_to_lds", count=index)


@pytest.mark.parametrize(("kernel", "index"), [("store", 1000), ("store", 2000), ("load", 2000), ("store", 49_999)])
def test_a_forbidden_gap_faults(emulator, bench, kernel, index):
    emulator.forbid(bench.address + 4000, 196_000)
    bench.run("store", count=999)
    bench.run("store", count=50_000)
    assert bench.run("load", count=1000)[0] == POISON
    with pytest.raises(LocalspecError, match=f"overrun .* byte {4 * index} of"):
        bench.run(kernel, count=index)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (1, "came to a lane read .* to barrier"),
        (2, "thread 5 to the end"),
        (3, r"wave \d came to barrier .* but wave \d to barrier"),
        (4, r"uniform\(\) on line \d+ differs"),
        (5, r"reads lane \d\d"),
        (6, "selector 00000008"),
        (7, "misaligned"),
        (8, "division by zero"),
    ],
)
def test_a_misused_primitive_faults(bench, bug, message):
    assert (bench.run("misuse", threads=64)[:64] == np.arange(64)).all()
    with pytest.raises(LocalspecError, match=f"misuse, .*{message}"):
        bench.run("misuse", threads=64, bug=bug)


def test_fresh_memory_is_not_a_number(bench):
    fresh = bench.read()
    assert all(np.isnan(fresh.view(kind)).all() for kind in (np.float16, np.float32, np.float64))


def test_a_staging_buffer_that_is_reused_too_soon_shows(bench):
    driver, (first, second) = bench.driver, (bench.driver.new_event() for _ in range(2))
    for word, event in ((0, first), (1, second)):
        driver.upload(bench.address + 4 * word, bench.staging[:1])
        driver.record(event)
    bench.staging[0] = 5
    driver.wait(first)
    bench.staging[0] = 6
    driver.wait(second)
    assert bench.read()[:2].tolist() == [5, 6]


def test_cudas_product_equals_wmma_over_an_emulated_mma(bench):
    operands = np.random.default_rng(0).integers(-64, 64, 2 * 32 * 8).astype(np.float16)
    wmma, through_mma = bench.run("both_products", operands.view(np.uint32)).view(np.float32).reshape(2, -1)
    assert len(np.unique(wmma)) > 200
    assert (wmma == through_mma).all()
