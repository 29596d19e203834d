"""What the compilers make of the primitives."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from cffi import FFI
from support.code_objects import Argument, read_kernels, split_assembly
from support.emulator import PROBE_ALONE

from localspec.backends.gpu import modules
from localspec.backends.gpu.runtime import cuda_build
from localspec.errors import LocalspecError
from localspec.program.abi import KERNEL_SOURCES

BUILD = runpy.run_path(str(Path(__file__).parents[3] / "kernels/build_gpu.py"))
SPECIAL = ("v_wmma_f32_16x16x16_f16", "v_wmma_i32_16x16x16_iu8", "row_xmask", "v_permlanex16_b32")

needs_nvcc = pytest.mark.skipif(not cuda_build.find_nvcc(), reason="nvcc is not installed")
needs_nvrtc = pytest.mark.skipif(not cuda_build.find_nvrtc(), reason="NVRTC is not installed")


@pytest.fixture
def probe_source(tmp_path):
    source = tmp_path / "probe.hip"
    source.write_text(f'#include "{PROBE_ALONE}"\n')
    return source


@pytest.mark.parametrize("architecture", modules.ARCHITECTURES)
@pytest.mark.parametrize("safe", [False, True])
def test_each_installed_code_object_is_for_its_card_and_describes_the_probe(architecture, safe):
    path = modules.code_object_path(architecture, safe)
    machine = path.read_bytes()[48]  # the low byte of the ELF header's flags
    assert machine == {"gfx1200": 0x48, "gfx1201": 0x4E}[architecture]
    ffi = FFI()
    ffi.cdef(modules.declarations())
    probe = read_kernels(path)["probe"]
    assert probe.arguments[0] == Argument("by_value", 0, ffi.sizeof("probe_arguments"))
    assert (probe.most_threads, probe.wave_size, probe.lds_bytes) == (64, 32, 64 * 4 + 2 * 16 - 8)
    assert (probe.scratch_bytes, probe.vgpr_spills, probe.sgpr_spills) == (0, 0, 0)


def test_the_fast_primitives_are_the_cards_own_instructions():
    text = "\n".join(split_assembly(modules.assembly())["probe"])
    assert [name for name in (*SPECIAL, "v_perm_b32", "v_pk_fma_f16", "s_endpgm") if name not in text] == []
    assert any(line.startswith("global_load_b128") and "TH_LOAD_NT" in line for line in text.splitlines())
    assert "flat_" not in text


def test_the_safe_primitives_use_no_special_instruction(tmp_path, probe_source):
    BUILD["build_variant"](tmp_path, "safe", [], probe_source)
    text = (tmp_path / "safe.s").read_text()
    assert "ds_bpermute_b32" in text
    assert [name for name in (*SPECIAL, "dpp", "permlane", "v_wmma") if name in text] == []


def test_a_pointer_read_from_memory_needs_the_hint(tmp_path):
    source = tmp_path / "indirect.hip"
    source.write_text(
        f'#include "{PROBE_ALONE.with_name("primitives.h")}"\n'
        "struct table { u32** rows; };\n"
        "LS_KERNEL(32) void plain(const table args) { barrier(), args.rows[lane_id()][1] = 2; }\n"
        "LS_KERNEL(32) void hinted(const table args) { barrier(), global(args.rows[lane_id()])[1] = 2; }\n"
    )
    BUILD["build_variant"](tmp_path, "fast", [], source)
    kernels = split_assembly((tmp_path / "fast.s").read_text())
    assert ["flat_store" in " ".join(kernels[name]) for name in ("plain", "hinted")] == [True, False]


def test_the_packaged_sources_are_all_that_a_first_use_needs(tmp_path, monkeypatch):
    BUILD["copy_sources"](tmp_path)
    in_tree = [path.relative_to(KERNEL_SOURCES) for path in modules.source_files()]
    monkeypatch.setattr(modules, "_FOLDER", tmp_path)
    monkeypatch.setattr(modules, "KERNEL_SOURCES", tmp_path / "sources")
    assert [path.relative_to(tmp_path / "sources") for path in modules.source_files()] == in_tree
    assert not (tmp_path / "sources/testing").exists()
    assert BUILD["ARCHITECTURES"] == modules.ARCHITECTURES
    with pytest.raises(LocalspecError, match="Install localspec again"):
        modules.code_object_path("gfx1201", safe=False)


@needs_nvcc
@pytest.mark.parametrize("defines", [[], ["-DLS_SAFE"]])
def test_nvccs_front_end_accepts_every_kernel(tmp_path, defines):
    """Generating their code takes minutes, so only the probe, which holds all the assembly, goes further."""
    nvcc, source = cuda_build.find_nvcc(), KERNEL_SOURCES / "gpu/kernels.hip"
    if b"-fdevice-syntax-only" not in subprocess.run([nvcc, "--help"], capture_output=True, check=True).stdout:
        pytest.skip("this nvcc cannot stop after its front end")
    flags = ["-x", "cu", "--std=c++20", "--expt-relaxed-constexpr", "-arch=sm_90", "--ptx", "-fdevice-syntax-only"]
    subprocess.run([nvcc, *flags, *defines, source, "-o", tmp_path / "unused"], check=True)


@needs_nvcc
@pytest.mark.full
def test_nvcc_compiles_every_kernel():
    """The result is kept by its source, so this is slow only after a change."""
    image = cuda_build.compiled_kernels("sm_90", safe=False).read_bytes()
    built_for_amd = read_kernels(modules.code_object_path("gfx1201", safe=False))
    assert [name for name in built_for_amd if f".text.{name}\0".encode() not in image] == []


@pytest.mark.parametrize(
    "absent", [pytest.param("find_nvrtc", marks=needs_nvcc), pytest.param("find_nvcc", marks=needs_nvrtc)]
)
@pytest.mark.parametrize(("architecture", "safe"), [("sm_90", False), ("sm_75", False), ("sm_90", True)])
def test_either_compiler_builds_each_form_of_the_primitives(monkeypatch, probe_source, absent, architecture, safe):
    monkeypatch.setattr(cuda_build, absent, lambda: None)
    assert b".text.probe\0" in cuda_build.compile_source(probe_source, architecture, safe)
    with pytest.raises(LocalspecError, match=r"cannot compile the kernels: .*\nInstall the CUDA toolkit"):
        cuda_build.compile_source(probe_source, "sm_1", safe)


def test_cuda_kernels_are_compiled_once_for_each_source(tmp_path, monkeypatch):
    shutil.copytree(KERNEL_SOURCES / "gpu", tmp_path / "sources/gpu")
    monkeypatch.setattr(modules, "_FOLDER", tmp_path)
    monkeypatch.setattr(modules, "KERNEL_SOURCES", tmp_path / "sources")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    builds = []
    monkeypatch.setattr(cuda_build, "compile_source", lambda *request: builds.append(request[1:]) or b"image")
    for safe in (False, False, True):
        assert cuda_build.compiled_kernels("sm_90", safe).read_bytes() == b"image"
    (tmp_path / "sources/gpu/primitives/cuda.h").write_text("// changed")
    cuda_build.compiled_kernels("sm_90", safe=False)
    assert builds == [("sm_90", False), ("sm_90", True), ("sm_90", False)]
