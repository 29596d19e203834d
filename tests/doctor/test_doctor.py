"""localspec doctor, on a few cases and at sizes that the emulator can run."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from gguf import GGMLQuantizationType as Type
from support.code_objects import read_kernels

from localspec.backends.choice import one_card
from localspec.backends.gpu import modules
from localspec.backends.gpu.checks import speeds
from localspec.backends.gpu.checks.isolation import Isolated
from localspec.backends.gpu.checks.self_test import Scope
from localspec.backends.gpu.runtime import system
from localspec.cli.main import execute
from localspec.doctor import diagnosis, rounds
from localspec.doctor.examination import Sizes

SHAPE = speeds.Shape("down", 64, 256, cycled_bytes=10_000)
SMALL = Sizes(
    scope=Scope((Type.Q4_K,), (), ("DeltaNet",)),
    decode_matmuls=[(Type.MXFP4, SHAPE)],
    read_mebibytes=2,
    empty_launches=3,
    matmul_types=[Type.Q4_K],
    matmul_shapes=[SHAPE],
    matmul_rows=(1, 17, 65),
    contexts=(40,),
    workload=rounds.Workload("tiny-MXFP4-native", "mtp", drafts=1, prefill_rows=4, rounds=3),
)


@pytest.fixture
def doctor(emulator, capfd, monkeypatch):
    def call(*arguments, sizes=SMALL):
        monkeypatch.setattr(diagnosis, "Sizes", lambda: sizes)
        return execute(["doctor", *map(str, arguments)]), *capfd.readouterr()

    return call


def show_hardware(bar_bytes):
    """An R9700 in a slot of eight lanes, as sysfs shows it."""
    port = system.ROOT / "sys/devices/pci0000:00/0000:00:01.1"
    card = port / "0000:0a:00.0"
    files = {
        card / "resource": f"0x0 {bar_bytes - 1:#x} 0x14220c\n0xfc000000 0xfc07ffff 0x40200\n0x0 0x0 0x0",
        card / "fw_version/mes_fw_version": "0x00000084",
        card / "hwmon/hwmon3/power1_cap": "300000000",
        card / "hwmon/hwmon3/freq1_input": "2350000000",
        card / "unique_id": "private-id",
        card / "serial_number": "private-serial",
        system.ROOT / "proc/cmdline": "root=UUID=private-disk iommu=pt amdgpu.runpm=0 cryptkey=private-key",
    }
    for folder, width in ((port, 8), (card, 16)):
        for name in ("current", "max"):
            files |= {folder / f"{name}_link_speed": "32.0 GT/s PCIe", folder / f"{name}_link_width": str(width)}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (system.ROOT / "sys/bus/pci/devices").mkdir(parents=True)
    (system.ROOT / "sys/bus/pci/devices" / card.name).symlink_to(card)


def test_a_machine_without_a_card_has_no_problem(doctor, monkeypatch):
    monkeypatch.delenv("LOCALSPEC_HIP_LIBRARY")
    status, out, err = doctor()
    assert (status, err) == (0, "")
    assert "cpu (" in out
    assert out.endswith("No problems found. No graphics card was tested.\n")


def test_each_usable_card_is_tested_and_the_others_explained(doctor, emulator):
    emulator.set_cards("gfx1036:512:integrated", "gfx1201:32624", "gfx1100:24560")
    status, out, err = doctor()
    assert status == 0
    assert err == "Testing the fast kernels on hip:1 (Emulated gfx1201, gfx1201)...\n"
    for phrase in ("7.1.0", "integrated GPU", "32,624 MiB, 64 compute units", "ok     DeltaNet, in a graph"):
        assert phrase in out
    assert "GB/s  MXFP4, down (64 x 256), 8 rows" in out
    assert "Advice     hip:2" in out
    assert out.endswith("No problems found.\n")


def test_the_device_and_the_kernels_can_be_chosen(doctor, emulator):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    status, out, _ = doctor("--device", "hip:1,2", "--kernels", "safe", "--json")
    report = json.loads(out)
    assert status == 1
    assert report["cards"][0]["self_test"] is None
    assert report["cards"][1]["self_test"]["checks"] == [
        {"name": f"{name}, launched plainly", "passed": True, "detail": ""} for name in ("primitives", "DeltaNet")
    ]
    assert [problem["cause"] for problem in report["problems"]] == ["There is no hip:2."]
    assert json.loads(doctor("--device", "cpu", "--json")[1])["cards"] == []


@pytest.mark.parametrize(
    ("effect", "detail"),
    [
        ("partial", "heads of 128 has an error of"),
        (
            "abort",
            "crashed (Aborted): Memory access fault by GPU node-1 The GPU runtime aborted; hip:0 was in the kernel",
        ),
        ("hang", "did not finish its work within 3 s (LOCALSPEC_GPU_TIMEOUT); hip:0 was in the kernel delta_rule"),
    ],
)
def test_a_failure_of_the_self_test_is_a_problem_with_a_cure(doctor, emulator, monkeypatch, effect, detail):
    emulator.set_defects(f"delta_rule:{effect}")
    monkeypatch.setenv("LOCALSPEC_GRAPHS", "0")
    monkeypatch.setenv("LOCALSPEC_GPU_TIMEOUT", "3")
    status, out, _ = doctor()
    assert status == 1 and "FAILED DeltaNet" in out and detail in out and "doctor --report FILE" in out


def test_a_full_card_is_a_problem_of_memory(doctor, emulator):
    emulator.set_cards("gfx1201:0")
    status, out, _ = doctor()
    assert status == 1 and "is out of memory" in out and "FAILED DeltaNet" not in out


def test_the_report_has_the_hardware_and_each_time_beside_its_projection(doctor, tmp_path):
    show_hardware(32 << 30)
    status, out, _ = doctor("--report", path := tmp_path / "report.json")
    report = json.loads(path.read_text())
    [card] = report["cards"]
    assert (status, report["running"], report["problems"]) == (0, None, []) and "BAR: 32,768 MiB" in out
    assert "private" not in path.read_text() and str(tmp_path.parent) not in path.read_text()
    hardware = card["hardware"]
    assert [link.split()[3] for link in hardware["links"]] == ["x8", "x16"]
    assert hardware["settings"] == {"mes_fw_version": "0x00000084", "power1_cap": "300000000"}
    assert hardware["boot_options"] == ["iommu=pt", "amdgpu.runpm=0"]
    assert card["profile"]["sensors_under_load"] == {"freq1_input": "2350000000"}
    timings = {each["name"]: each for each in card["profile"]["timings"]}
    [gap] = (timings.pop(name) for name in list(timings) if "host's gap" in name)
    assert gap["microseconds"] > 0 and gap["projected_microseconds"] > 0
    assert all(each["microseconds"] > 0 and each["projected_microseconds"] > 0 for each in timings.values())
    for part in ("plain read", "empty launch, in a graph", "256), 65 rows", "q8_0 cache, 8 rows at 40", "a round of"):
        assert any(part in name for name in timings), part
    assert [name.split(", ")[-1] for name in timings if "17 rows" in name] == ["17 rows", "17 rows of a batch"]
    in_rounds = {name.partition(": ")[2].partition(",")[0] for name in timings if name.startswith("round, ")}
    assert {"gemv", "attend_streaming", "delta_rule", "propose", "verify_rows"} <= in_rounds
    assert in_rounds <= set(read_kernels(modules.code_object_path("gfx1201", False)))


def test_the_rounds_are_those_of_the_named_drafter_and_not_of_the_models_own_head(emulator, tmp_path):
    workload = dataclasses.replace(SMALL.workload, drafter="lookup")
    job = rounds.Job(one_card("hip:0", print), False, tmp_path, tmp_path, workload)
    with Isolated() as child:
        names = " ".join(each.name for each in child.call(rounds.time_kernels, job, "round"))
    assert "verify_rows" in names and "concat" not in names


def test_a_step_that_faults_is_named_and_the_others_are_still_timed(doctor, emulator, tmp_path):
    emulator.set_defects("read_memory:abort")
    sizes = dataclasses.replace(SMALL, workload=rounds.Workload("no such kind"))
    status, _, _ = doctor("--report", path := tmp_path / "report.json", sizes=sizes)
    profile = json.loads(path.read_text())["cards"][0]["profile"]
    assert status == 1 and list(profile["unfinished"]) == ["timing the ceilings", "timing rounds of no such kind"]
    assert "read_memory" in profile["unfinished"]["timing the ceilings"] and len(profile["timings"]) == 6


def test_a_hang_that_ends_in_a_power_cut_leaves_a_report_that_names_the_step(emulator, tmp_path):
    emulator.set_defects("gemv:hang")
    path, step = tmp_path / "report.json", "hip:0: embedding and matmul, F32, launched plainly"
    with subprocess.Popen([sys.executable, "-m", "localspec", "doctor", "--report", path], process_group=0) as process:
        while process.poll() is None and not (path.exists() and json.loads(path.read_text())["running"] == step):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    report = json.loads(path.read_text())
    assert report["running"] == step and report["runtimes"][0]["version"] == "7.1.0"
    assert [check["name"] for check in report["cards"][0]["self_test"]["checks"]] == ["primitives, launched plainly"]


@pytest.mark.parametrize("target", ["/dev/null", "/proc/report.json"])
def test_a_report_that_cannot_be_written_is_refused_before_any_test(doctor, emulator, target):
    status, _, err = doctor("--report", target)
    assert status and target.removesuffix("/report.json") in err and emulator.counters.launches == 0


def test_a_card_out_of_reach_is_a_problem_with_a_cure(doctor, emulator):
    emulator.set_cards()
    emulator.show_in_sysfs(nodes=[])
    status, out, _ = doctor()
    assert status == 1
    assert "Problem    /dev/kfd is missing.\n           Start a container with" in out


def test_known_hazards_are_advice(doctor, monkeypatch):
    parameter = system.ROOT / "sys/module/amdgpu/parameters/runpm"
    parameter.parent.mkdir(parents=True)
    parameter.write_text("-1\n")
    monkeypatch.setenv("GPU_MAX_HW_QUEUES", "4")
    monkeypatch.setenv("HIP_FORCE_DEV_KERNARG", "0")
    show_hardware(256 << 20)
    status, out, _ = doctor()
    assert status == 0
    assert "amdgpu.runpm=0" in out
    assert "With GPU_MAX_HW_QUEUES=4" in out and "With HIP_FORCE_DEV_KERNARG=0" in out
    assert "a BAR of 256 MiB" in out and "Resizable BAR" in out


def test_the_report_for_a_bug_holds_no_name_or_secret(doctor, monkeypatch):
    settings = {"HOME": "/users/ada", "USER": "ada", "HF_TOKEN": "hf_secret", "ROCM_PATH": "/data/ada/rocm"}
    settings |= {"HIP_PATH": "/home/grace/hip", "LOCALSPEC_HIP_LIBRARY": "/users/ada/lib/libamdhip64.so"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    status, out, _ = doctor("--json")
    report = json.loads(out)
    assert (status, report["version"]) == (1, 1)
    assert report["environment"]["ROCM_PATH"] == "/data/USER/rocm"
    assert "~/lib/libamdhip64.so" in report["problems"][0]["cause"]
    assert [word for word in ("/ada", "grace", "hf_secret") if word in out] == []


@pytest.mark.parametrize("arguments", [("--device", "vulkan"), ("--device", "hip:x"), ("--kernels", "quick")])
def test_bad_options_are_refused(doctor, arguments):
    status, out, err = doctor(*arguments)
    assert (status, out) == (1, "")
    assert repr(arguments[1]) in err
