"""localspec doctor. The kernels' own checks are tested beside the kernels, so the self-test here is the probe alone."""

import json

import pytest
from support.stand_in import PROBE_ALONE

from localspec.backends.gpu import isolation, system
from localspec.cli.main import execute

PROBING = """
with open_driver(kind, index) as driver:
    driver.load_kernels(safe)
    check = Check(f"probe of {index}, safe={safe}", not wrong_primitives(driver, graph=False), "")
return SelfTest(checks=[check], speeds=[Speed("copy", 612.4)])
"""


@pytest.fixture
def doctor(stand_in, capfd, monkeypatch):
    stand_in.set_source(PROBE_ALONE)
    child_code = isolation.CHILD_CODE

    def call(*arguments, self_test=PROBING):
        lines = [
            "import os, sys, time",
            "from localspec.backends.gpu import self_test",
            "from localspec.backends.gpu.cards import open_driver",
            "from localspec.backends.gpu.probe import wrong_primitives",
            "from localspec.backends.gpu.self_test import Check, SelfTest, Speed",
            "def replacement(kind, index, safe):",
            *(f"    {line}" for line in self_test.splitlines()),
            "self_test.full_report = replacement",
        ]
        monkeypatch.setattr(isolation, "CHILD_CODE", "\n".join([*lines, child_code]))
        return execute(["doctor", *arguments]), *capfd.readouterr()

    return call


def test_a_machine_without_a_card_has_no_problem(doctor, monkeypatch):
    monkeypatch.delenv("LOCALSPEC_HIP_LIBRARY")
    status, out, err = doctor()
    assert (status, err) == (0, "")
    assert "cpu (" in out
    assert out.endswith("No problems found. No graphics card was tested.\n")


def test_each_usable_card_is_tested_and_the_others_explained(doctor, stand_in):
    stand_in.set_cards("gfx1036:512:integrated", "gfx1201:32624", "gfx1100:24560")
    status, out, err = doctor()
    assert status == 0
    assert err == "Testing the fast kernels on hip:1 (Stand-in gfx1201, gfx1201)...\n"
    for phrase in ("7.1.0", "integrated GPU", "32,624 MiB, 64 compute units", "ok     probe of 1, safe=False"):
        assert phrase in out
    assert "612 GB/s  copy" in out
    assert "Advice     hip:2" in out
    assert out.endswith("No problems found.\n")


def test_the_device_and_the_kernels_can_be_chosen(doctor, stand_in):
    stand_in.set_cards("gfx1201:32624", "gfx1201:32624")
    status, out, _ = doctor("--device", "hip:1,2", "--kernels", "safe", "--json")
    report = json.loads(out)
    assert status == 1
    assert report["cards"][0]["self_test"] is None
    assert report["cards"][1]["self_test"]["checks"] == [
        {"name": "probe of 1, safe=True", "passed": True, "detail": ""}
    ]
    assert [problem["cause"] for problem in report["problems"]] == ["There is no hip:2."]
    assert json.loads(doctor("--device", "cpu", "--json")[1])["cards"] == []


@pytest.mark.parametrize(
    ("self_test", "detail"),
    [
        ('return SelfTest(checks=[Check("matmul", False, "wrong bits")], speeds=[])', "matmul: wrong bits"),
        ('print("Memory access fault", file=sys.stderr); os.kill(os.getpid(), 9)', "crashed (Killed): Memory access"),
        ("open_driver(kind, index).allocate(1 << 40)", "is out of memory"),
    ],
)
def test_a_failure_of_the_self_test_is_a_problem_with_a_cure(doctor, self_test, detail):
    status, out, _ = doctor(self_test=self_test)
    assert status == 1
    assert "FAILED" in out
    assert detail in out
    assert "Try --kernels safe" in out


def test_a_hang_is_a_problem(doctor, monkeypatch):
    monkeypatch.setattr(isolation, "LIMIT_SECONDS", 0.2)
    status, out, _ = doctor("--kernels", "safe", self_test="time.sleep(60)")
    assert status == 1
    assert "stopped after 0.2 seconds" in out
    assert "Use --device cpu" in out


def test_a_card_out_of_reach_is_a_problem_with_a_cure(doctor, stand_in):
    stand_in.set_cards()
    stand_in.show_in_sysfs(nodes=[])
    status, out, _ = doctor()
    assert status == 1
    assert "Problem    /dev/kfd is missing.\n           Start a container with" in out


def test_known_hazards_are_advice(doctor, monkeypatch):
    parameter = system.ROOT / "sys/module/amdgpu/parameters/runpm"
    parameter.parent.mkdir(parents=True)
    parameter.write_text("-1\n")
    monkeypatch.setenv("GPU_MAX_HW_QUEUES", "4")
    status, out, _ = doctor()
    assert status == 0
    assert "amdgpu.runpm=0" in out
    assert "With GPU_MAX_HW_QUEUES=4" in out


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
