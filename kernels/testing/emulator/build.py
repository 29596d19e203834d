"""Builds the emulator of libamdhip64, or the kernels that it runs, unless they are cached, and prints the path.

    export LOCALSPEC_HIP_LIBRARY=$(python kernels/testing/emulator/build.py)

The library calls this script with `fast` or `safe` when a module is loaded. EMULATOR_SOURCE names another source
than kernels.hip. A real model's pass can take minutes here, so set LOCALSPEC_GPU_TIMEOUT too."""

import fcntl
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
KERNELS = FOLDER.parents[1]
CACHE = Path.home() / ".cache/localspec-dev/emulator"
KEPT_BUILDS = 12

_HAS_AVX2 = {"avx2", "fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())
_COMPILER = (
    *shlex.split(os.environ.get("CXX", "c++")),
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno", "-U_FORTIFY_SOURCE"),
    *("-fno-stack-protector", "-fcf-protection=none", "-fno-threadsafe-statics", "-Wall", "-Wno-psabi"),
    *(("-mavx2", "-mfma", "-mf16c", "-mtune=skylake") if _HAS_AVX2 else ()),  # generic tuning splits wide moves
)

_GAP = r"(?:\s|\#[^\n]*\n)*"  # the preprocessor leaves line markers between tokens
_KERNEL = re.compile(rf"EMULATOR_KERNEL\b(.*?)EMULATOR_THREADS({_GAP}void{_GAP}(\w+){_GAP}\([^)]*\))", re.DOTALL)
_LDS = re.compile(r"EMULATOR_LDS\b([^;]*?(\w+)\s*(?:\[[^;]*\])?\s*);")


def library() -> Path:
    builder = json.dumps(shlex.join([sys.executable, str(FOLDER / "build.py")]))

    def build(output: Path) -> None:
        def compile_unit(unit: Path) -> Path:
            built = output.with_name(f"{unit.stem}.o")
            level = "-O0" if unit.stem == "runtime" else "-O3"
            _compile(level, "-ffp-contract=fast", f"-DEMULATOR_BUILDER={builder}", "-c", unit, "-o", built)
            return built

        with ThreadPoolExecutor(os.cpu_count()) as workers:
            _compile("-shared", *workers.map(compile_unit, FOLDER.glob("*.cpp")), "-ldl", "-pthread", "-o", output)

    sources = sorted(path for path in FOLDER.iterdir() if path.suffix in (".h", ".cpp", ".py"))
    return _cached("library", [builder, *(path.read_text() for path in sources)], build)


def kernels(variant: str, source: Path) -> Path:
    def build(output: Path) -> None:
        unit = output.with_suffix(".ii")
        unit.write_text(_LDS.sub(_declare_lds, _KERNEL.sub(_export_kernel, expanded)))
        _compile("-O2", "-ffp-contract=off", "-fno-exceptions", "-shared", unit, runtime, "-o", output)

    runtime = library()
    defines = ["-DLS_EMULATOR", *(["-DLS_SAFE"] if variant == "safe" else [])]
    expanded = _compile(*defines, "-O2", "-I", KERNELS / "gpu", "-x", "c++", "-E", "-include", source, os.devnull)
    return _cached(f"{source.stem}-{variant}", [str(runtime), expanded], build)


def _export_kernel(match: re.Match[str]) -> str:
    threads, signature, name = match.groups()
    declaration = re.sub(r"\#[^\n]*\n|\n", " ", signature)
    entry = f'extern "C" __attribute__((visibility("default"))) const emulator::Kernel emulator_kernel_{name}'
    return f"static {declaration}; {entry} = emulator::describe<{name}>({threads}); static {signature}"


def _declare_lds(match: re.Match[str]) -> str:
    declaration, name = match.groups()
    return (
        f'struct {name}_type {{ {declaration}; }}; static emulator::Lds {name}_lds(sizeof({name}_type), "{name}"); '
        f"static auto& {name} = static_cast<{name}_type*>({name}_lds.data)->{name}; {name}_lds.enter();"
    )


def _compile(*arguments: str | Path) -> str:
    done = subprocess.run([*_COMPILER, *arguments], check=False, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit("The emulator does not compile.")
    return done.stdout


def _cached(kind: str, inputs: list[str], build: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256("\0".join([*_COMPILER, *inputs]).encode())
    path = CACHE / f"{kind}-{digest.hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with (CACHE / f"{kind}.lock").open("w") as lock, tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                build(Path(scratch, path.name))
                Path(scratch, path.name).replace(path)
            for stale in sorted(CACHE.glob(f"{kind}-*.so"), key=os.path.getmtime)[:-KEPT_BUILDS]:
                stale.unlink()
    path.touch()
    return path


if __name__ == "__main__":
    if sys.argv[1:] in (["fast"], ["safe"]):
        print(kernels(sys.argv[1], Path(os.environ.get("EMULATOR_SOURCE", KERNELS / "gpu/kernels.hip"))))
    elif sys.argv[1:]:
        sys.exit(__doc__)
    else:
        print(library())
