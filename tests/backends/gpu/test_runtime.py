"""Finding the runtime, choosing a card, and saying why one cannot be used."""

import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from localspec.backends.gpu.runtime import cards, cuda_build, libraries, system
from localspec.backends.gpu.runtime.cards import find_card, open_driver
from localspec.errors import LocalspecError

IGPU = "gfx1036:65536:integrated"
REAL_RUNTIME = Path.home() / ".cache/localspec-dev/hip/lib/libamdhip64.so"


@pytest.fixture
def unaided(emulator, monkeypatch, tmp_path):
    """The search finds only what a test puts in its way."""
    for name in ("LOCALSPEC_HIP_LIBRARY", "ROCM_PATH", "HIP_PATH", "LD_LIBRARY_PATH", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "environment"))
    search = libraries.hip_candidates
    monkeypatch.setattr(libraries, "hip_candidates", lambda: (path for path in search() if "/" in path))


def choice():
    warnings = []
    return find_card(warnings.append), warnings


def refusal(kind="hip", index=None):
    with pytest.raises(LocalspecError) as caught:
        open_driver(kind, index)
    assert len(str(caught.value).splitlines()) == 2
    return str(caught.value)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return str(path)


@pytest.mark.parametrize(
    ("entries", "index"),
    [
        ((IGPU, "gfx1201:32624"), 1),
        (("gfx1151:98304", "gfx1200:16304", "gfx1100:49152", "gfx1201:32624"), 3),
        (("gfx1201:32620", "gfx1201:32624"), 0),
    ],
)
def test_auto_takes_the_largest_supported_card(emulator, entries, index):
    emulator.set_cards(*entries)
    assert choice() == (("hip", index), [])
    with open_driver("hip", None) as driver:
        card = driver.card
    assert (card.index, card.name, card.architecture, card.compute_units) == (index, "Emulated gfx1201", "gfx1201", 64)
    assert card.total_bytes >> 20 == int(entries[index].split(":")[1])


def test_an_integrated_gpu_is_never_used_and_is_no_cause_for_a_warning(emulator):
    emulator.set_cards(IGPU)
    assert choice() == (None, [])
    assert "finds no graphics card" in refusal()
    assert "integrated" in refusal(index=0)


def test_a_missing_index_lists_the_cards(emulator):
    assert "There is no hip:1.\nChoose from hip:0 (Emulated gfx1201, gfx1201)." in refusal(index=1)
    assert "There is no hip:-1" in refusal(index=-1)


@pytest.mark.parametrize("version", [None, 100306])
def test_without_a_card_no_runtime_is_loaded(emulator, unaided, monkeypatch, version):
    if version:
        emulator.show_in_sysfs(version)
    monkeypatch.setattr(libraries, "load", pytest.fail)
    assert choice() == (None, [])


def says_loudly(*phrases):
    chosen, [warning] = choice()
    assert chosen is None
    assert all(phrase in warning and phrase in refusal() for phrase in phrases), warning


def test_an_unsupported_card_is_reported(emulator):
    emulator.set_cards(IGPU, "gfx1100:24560")
    says_loudly("hip:1", "not an RDNA4 card")


def test_a_card_without_a_runtime_is_reported(emulator, unaided):
    emulator.show_in_sysfs()
    says_loudly("was not found", "Install ROCm 6.4")


def test_a_card_that_the_runtime_misses_is_reported(emulator):
    emulator.show_in_sysfs()
    emulator.set_cards(IGPU)
    says_loudly("version 7.1.0, finds no graphics card", "ROCm 6.4 or later")


def test_a_card_without_its_kernel_driver_is_reported(emulator):
    emulator.show_on_the_bus()
    emulator.set_cards()
    says_loudly("amdgpu driver has not taken the gfx1201 card", "linux-firmware")


def test_a_container_without_the_devices_is_reported(emulator):
    emulator.show_in_sysfs(nodes=["kfd"])
    emulator.set_cards()
    says_loudly("/dev/dri/renderD128 is missing", "--device /dev/dri")


def test_missing_permission_is_reported(emulator, monkeypatch):
    emulator.show_in_sysfs()
    emulator.set_cards()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    says_loudly("may not open /dev/kfd", "usermod -aG render,video")


@pytest.mark.parametrize(("real", "shown"), [(120001, "gfx1100"), (110000, "gfx1201")])
def test_a_disguised_card_is_refused(emulator, monkeypatch, real, shown):
    emulator.show_in_sysfs(real)
    emulator.set_cards(f"{shown}:24560")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    says_loudly("HSA_OVERRIDE_GFX_VERSION", "Unset it")


def test_a_card_that_the_user_hid_is_left_alone(emulator, monkeypatch):
    emulator.show_in_sysfs()
    emulator.set_cards()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    assert choice() == (None, [])
    assert "HIP_VISIBLE_DEVICES=-1" in refusal()


@pytest.mark.parametrize("wrong", ["/nowhere/libamdhip64.so", ctypes.util.find_library("m")])
def test_a_wrong_override_is_never_passed_over(emulator, monkeypatch, wrong):
    monkeypatch.setenv("LOCALSPEC_HIP_LIBRARY", wrong)
    says_loudly("LOCALSPEC_HIP_LIBRARY does not lead to")


def test_nvidias_card_is_taken_after_a_warning_about_amds(emulator, monkeypatch):
    emulator.set_cards("gfx1100:24560", "sm_61:32768", "sm_89:24564")
    monkeypatch.setattr(cards, "missing_compiler", lambda _: None)
    chosen, [warning] = choice()
    assert chosen == ("cuda", 1)
    assert "gfx1100" in warning
    assert "too old" in refusal("cuda", 0)


def test_nvidias_card_without_a_compiler_is_reported(emulator, monkeypatch, tmp_path):
    emulator.set_cards("sm_89:24564")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("find_nvcc", "find_nvrtc"):
        monkeypatch.setattr(cuda_build, name, lambda: None)
    chosen, [warning] = choice()
    assert chosen is None
    assert "neither nvcc nor NVRTC" in warning


def test_the_search_goes_from_the_users_choice_to_pytorchs_copy(emulator, unaided, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "chosen"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f":{tmp_path / 'on path'}")
    places = [
        tmp_path / "chosen/lib/libamdhip64.so.7",
        tmp_path / "on path/libamdhip64.so.6",
        tmp_path / "site/_rocm_sdk_core/lib/libamdhip64.so.7",
        tmp_path / "environment/lib/libamdhip64.so.6.4.1",
        system.ROOT / "opt/rocm/lib/libamdhip64.so.6",
        system.ROOT / "opt/rocm-7.10.0/lib/libamdhip64.so.7",
        system.ROOT / "opt/rocm-7.2.0/lib/libamdhip64.so.7",
        tmp_path / "site/torch/lib/libamdhip64.so",
    ]
    link(system.ROOT / "opt/rocm-5.7.1/lib/libamdhip64.so.5", emulator.path)
    for place in places:
        link(place, emulator.path)
    for place in places:
        assert libraries.load("hip").path == str(place)
        place.unlink()
    assert "was not found" in refusal()


def test_a_broken_runtime_is_named_unless_another_serves(emulator, unaided, tmp_path):
    broken = system.ROOT / "opt/rocm/lib/libamdhip64.so.7"
    broken.parent.mkdir(parents=True)
    broken.write_text("cut short")
    assert f"cannot be used: {broken}" in refusal()
    working = link(tmp_path / "site/torch/lib/libamdhip64.so", emulator.path)
    assert libraries.load("hip").path == working


@pytest.mark.parametrize("name", ["GPU_MAX_HW_QUEUES", "HIP_FORCE_DEV_KERNARG"])
@pytest.mark.parametrize(("given", "used"), [(None, "1"), ("0", "0")])
def test_one_queue_and_arguments_on_the_card_unless_the_user_says_otherwise(emulator, monkeypatch, name, given, used):
    monkeypatch.setenv(name, given or "")
    if given is None:
        monkeypatch.delenv(name)
    monkeypatch.setattr(libraries, "_open", lambda *_: os.environ[name])  # the library reads it as it loads
    assert libraries.load("hip") == used


WITH_THE_REAL_RUNTIME = """
import json
from localspec.backends.gpu.runtime import cards
from localspec.backends.gpu.runtime import driver
from localspec.backends.gpu.runtime import native_driver
from localspec.backends.gpu.runtime import libraries
from localspec.errors import LocalspecError

api = libraries.load("hip")
card = driver.Card("hip", 0, "absent", "gfx1201", 1 << 30, 64, False)
errors = []
for attempt in (lambda: cards.open_driver("hip", None), lambda: native_driver.NativeDriver(api, card)):
    try:
        attempt()
    except LocalspecError as error:
        errors.append(str(error))
print(json.dumps([api.version(), len(api.cards()), cards.find_card(print), errors]))
"""


@pytest.mark.skipif(not REAL_RUNTIME.exists(), reason="the real libamdhip64 is not installed: .ci/run shows how")
@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
def test_the_real_runtime_has_every_entry_point_and_no_card():
    environment = os.environ | {"LOCALSPEC_HIP_LIBRARY": str(REAL_RUNTIME), "CUDA_VISIBLE_DEVICES": ""}
    environment["LD_PRELOAD"] = str(REAL_RUNTIME.with_name("libstdc++.so.6"))
    done = subprocess.run(
        [sys.executable, "-c", WITH_THE_REAL_RUNTIME], env=environment, capture_output=True, check=True
    )
    version, count, chosen, (from_opening, from_driver) = json.loads(done.stdout)
    assert int(version.split(".")[0]) >= 6
    assert (count, chosen) == (0, None)
    assert "no card to use" in from_opening
    assert "(HIP error 100)" in from_driver
