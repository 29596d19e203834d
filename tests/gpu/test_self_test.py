"""The self-test on the stand-in: what it covers, what it refuses and what it remembers."""

import dataclasses
import json

import pytest
from gguf import GGMLQuantizationType as Type

from localspec.backends.choice import open_device
from localspec.backends.gpu import modules, native_driver, packing, self_test, speeds
from localspec.backends.gpu.code_object import read_kernels
from localspec.backends.gpu.hip import HipApi
from localspec.backends.gpu.layout import Layout
from localspec.backends.gpu.variants import Variants
from localspec.backends.trials import cases
from localspec.errors import LocalspecError
from localspec.files.random_blocks import random_weight

SMALL = [
    (Type.Q4_K, speeds.Shape("gate", 70, 512, normed=True, gated=True)),
    (Type.MXFP4, speeds.Shape("down", 64, 96)),
]


@pytest.fixture
def records(stand_in, tmp_path, monkeypatch):
    """A card that has never been tested."""
    open_device("hip:0", tested=False).close()
    monkeypatch.setattr(self_test.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.delenv(self_test.GRAPHS_SWITCH, raising=False)
    return tmp_path / "self-test"


@pytest.fixture
def few_cases(monkeypatch):
    def some(weights):
        return [case for case in cases.every_case(weights) if case.name in ("Q5_K", "heads of 96", "301 tokens")]

    monkeypatch.setattr(self_test, "every_case", some)


def plant(monkeypatch, kernel, change, in_graphs_only=False):
    """`change` takes each launch of a kernel, and gives the one that is really made."""
    prepare = native_driver.NativeDriver.prepare

    def planted(driver, launches, graph):
        wrong = [change(each) if each.kernel == kernel else each for each in launches]
        return prepare(driver, wrong if graph or not in_graphs_only else launches, graph)

    monkeypatch.setattr(native_driver.NativeDriver, "prepare", planted)


def first_group_only(launch):
    return dataclasses.replace(launch, grid=(1, 1, 1))


def test_the_cases_launch_every_kernel_of_one_card():
    programs = [program for case in cases.every_case(random_weight) for program in case.programs]
    layout = Layout(programs, Variants(f16_rows=128))
    launched = {call.kernel for lists in layout.calls.values() for calls in lists.values() for call in calls}
    # The probe is a check of its own, and a pair's exchange has its own trial.
    assert set(read_kernels(modules.code_object_path("gfx1201", False))) - launched <= {"probe", "exchange"}


def test_a_sound_card_is_tested_once(records, stand_in):
    open_device("hip:0").close()
    launches = stand_in.counters.graph_launches
    [record] = records.glob("*.json")
    assert launches > 100 and json.loads(record.read_text())["version"] == 1
    open_device("hip:0").close()
    assert stand_in.counters.graph_launches == launches
    assert stand_in.counters.device_bytes == 0


def test_another_card_runtime_or_build_is_tested_again(records, stand_in, few_cases, monkeypatch, tmp_path):
    stand_in.set_cards("gfx1201:32624", "gfx1201:32624")
    rebuilt = tmp_path / "kernels_gfx1201_fast.hsaco"
    rebuilt.write_bytes(modules.code_object_path("gfx1201", False).read_bytes() + b"\0")
    for index in (0, 1):
        self_test.require_sound("hip", index, safe=False)
    monkeypatch.setattr(HipApi, "version", lambda _: "9.9.9")
    self_test.require_sound("hip", 0, safe=False)
    monkeypatch.setattr(modules, "code_object_path", lambda *_: rebuilt)
    self_test.require_sound("hip", 0, safe=False)
    assert len(list(records.glob("*.json"))) == 4


def test_a_cache_folder_that_cannot_be_written_stops_nothing(records, few_cases, stand_in):
    records.write_text("a file in the way")
    self_test.require_sound("hip", 0, safe=False)
    assert stand_in.counters.graph_launches > 0


def test_one_wrong_bit_in_each_word_of_weights_is_refused(records, few_cases, monkeypatch):
    pack = packing.Packer.pack

    def planted(packer, piece, out):
        pack(packer, piece, out)
        out[::4] ^= 1

    monkeypatch.setattr(packing.Packer, "pack", planted)
    with pytest.raises(LocalspecError, match=r"fails its self-test.*Q5_K has an error of .*\nUse --kernels safe"):
        open_device("hip:0")
    assert not records.exists()


@pytest.mark.parametrize(("kernel", "fault"), [("verify_rows", "gives other tokens"), ("export_rows", "error of nan")])
def test_a_kernel_that_leaves_work_undone_is_refused(records, few_cases, monkeypatch, kernel, fault):
    monkeypatch.setenv(self_test.GRAPHS_SWITCH, "0")
    plant(monkeypatch, kernel, first_group_only)
    with pytest.raises(LocalspecError, match=f"launched plainly.*{fault}"):
        self_test.require_sound("hip", None, safe=False)


def test_bits_that_depend_on_the_row_count_are_refused(records, few_cases, monkeypatch):
    afresh = cases.Rows.afresh

    def planted(rows, passes):
        return afresh(rows, passes) * (1 + 2e-7 * (rows.device.on_card and passes[0].rows == 16))

    monkeypatch.setattr(cases.Rows, "afresh", planted)
    with pytest.raises(LocalspecError, match="other bits at 16 rows"):
        self_test.require_sound("hip", 0, safe=False)


def test_a_card_that_is_wrong_only_in_graphs_is_offered_plain_launches(records, few_cases, monkeypatch, stand_in):
    plant(monkeypatch, "look_up", first_group_only, in_graphs_only=True)
    with pytest.raises(LocalspecError, match=r"wrong only in graphs. Set LOCALSPEC_GRAPHS=0.*--kernels safe"):
        open_device("hip:0")
    report = self_test.full_report("hip", 0, safe=False)
    assert "LOCALSPEC_GRAPHS=0" in report.checks[-1].detail and not report.speeds

    monkeypatch.setenv("LOCALSPEC_GRAPHS", "0")
    graphs, device, rows = stand_in.counters.graph_launches, open_device("hip:0"), cases.ops.row_ops("join")
    device.load(rows.programs, lambda *_: None)
    rows.attach(device)
    assert rows.in_passes_of().any() and stand_in.counters.graph_launches == graphs
    device.close()
    monkeypatch.setenv("LOCALSPEC_GRAPHS", "off")
    with pytest.raises(LocalspecError, match="takes 0"):
        open_device("hip:0")


def assert_full_report_passes(monkeypatch, safe):
    monkeypatch.setattr(speeds, "matmuls", lambda: SMALL)
    monkeypatch.setattr(speeds, "ROTATION_BYTES", 30_000)
    report = self_test.full_report("hip", 0, safe)
    assert [check for check in report.checks if not check.passed] == []
    manners = {check.name.rpartition(", ")[2] for check in report.checks}
    assert manners == ({"launched plainly"} if safe else {"launched plainly", "in a graph"})
    assert [speed.gigabytes_per_second > 0 for speed in report.speeds] == [True, True]


def test_the_full_report_has_checks_and_speeds(records, few_cases, monkeypatch):
    assert_full_report_passes(monkeypatch, safe=False)


@pytest.mark.full
@pytest.mark.parametrize("safe", [False, True])
def test_every_case_passes_at_every_row_count(records, monkeypatch, safe):
    assert_full_report_passes(monkeypatch, safe)
