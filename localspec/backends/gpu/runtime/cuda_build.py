"""Compiles the kernels for an NVIDIA card on first use, with nvcc or else NVRTC, and keeps the result."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

import platformdirs

from localspec.backends.gpu import modules
from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output, exclusive_lock
from localspec.program.abi import KERNEL_SOURCES

_FLAGS = ("--std=c++20", "--fmad=false")
_CURE = "Install the CUDA toolkit, version 12 or later, or run: pip install nvidia-cuda-nvrtc-cu12"


def compiled_kernels(architecture: str, safe: bool) -> Path:
    path = _cache_path(architecture, safe)
    if not path.exists():
        with exclusive_lock(path.with_name("lock")):
            if not path.exists():
                image = compile_source(KERNEL_SOURCES / "gpu/kernels.hip", architecture, safe)
                with atomic_output(path, len(image)) as temporary:
                    temporary.write_bytes(image)
    return path


def missing_compiler(architecture: str) -> str | None:
    """The problem and its cure, if the kernels are not compiled yet and cannot be."""
    if _cache_path(architecture, safe=False).exists() or find_nvcc() or find_nvrtc():
        return None
    return f"The kernels for {architecture} are compiled on first use, but neither nvcc nor NVRTC is here.\n{_CURE}"


def compile_source(source: Path, architecture: str, safe: bool) -> bytes:
    flags = [*_FLAGS, f"--gpu-architecture={architecture}", *(["-DLS_SAFE"] if safe else [])]
    failure = LocalspecError(f"Neither nvcc nor NVRTC is here to compile the kernels.\n{_CURE}")
    # An nvcc that is too old for the card or for the host's compiler is common, beside an NVRTC that serves.
    for find, compile_with in ((find_nvcc, compile_with_nvcc), (find_nvrtc, compile_with_nvrtc)):
        if compiler := find():
            try:
                return compile_with(compiler, source, flags)
            except LocalspecError as error:
                failure = error
    raise failure


def find_nvcc() -> Path | None:
    folders = [os.environ.get("PATH", ""), *(str(root / "bin") for root in _toolkits())]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found) if found else None


def find_nvrtc() -> Path | None:
    """In a toolkit, in NVIDIA's wheels (which PyTorch brings along), or in the system's folder."""
    places = [
        *((root, "lib64") for root in _toolkits()),
        *((Path(entry), "nvidia/*/lib") for entry in sys.path if entry),
        (Path("/usr/lib"), "*-linux-gnu"),
    ]
    found = (path for root, folder in places for path in sorted(root.glob(f"{folder}/libnvrtc.so.*"), reverse=True))
    return next(found, None)


def compile_with_nvcc(nvcc: Path, source: Path, flags: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.cubin")
        command = [str(nvcc), "-x", "cu", "--cubin", "--expt-relaxed-constexpr", *flags, str(source), f"-o={output}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise _failure("nvcc", done.stderr + done.stdout)
        return output.read_bytes()


def compile_with_nvrtc(path: Path, source: Path, flags: list[str]) -> bytes:
    try:
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # it opens these by name alone
            ctypes.CDLL(str(builtins))
        nvrtc = ctypes.CDLL(str(path))
    except OSError as error:
        raise _failure("NVRTC", str(error)) from None
    folders = (source.parent, KERNEL_SOURCES / "gpu/primitives/include")
    options = [os.fsencode(each) for each in (*flags, "-default-device", *(f"-I{folder}" for folder in folders))]
    program = c_void_p()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, byref(size))
        contents = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, contents)
        return contents.raw

    nvrtc.nvrtcCreateProgram(byref(program), source.read_bytes(), os.fsencode(source), 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            raise _failure("NVRTC", fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _failure(compiler: str, log: str) -> LocalspecError:
    lines = log.strip().splitlines() or ["it gave no reason"]
    reason = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
    return LocalspecError(f"{compiler} cannot compile the kernels: {reason.strip()}\n{_CURE}")


def _toolkits() -> list[Path]:
    named = [os.environ.get(variable) for variable in ("CUDA_HOME", "CUDA_PATH")]
    return [Path(root) for root in (*named, "/usr/local/cuda", "/opt/cuda") if root]


def _cache_path(architecture: str, safe: bool) -> Path:
    digest = hashlib.sha256(repr(_FLAGS).encode())
    for path in modules.source_files():
        digest.update(path.read_bytes())
    name = f"kernels_{architecture}_{'safe' if safe else 'fast'}_{digest.hexdigest()[:16]}.cubin"
    return platformdirs.user_cache_path("localspec") / "cuda" / name
