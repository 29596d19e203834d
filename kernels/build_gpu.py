"""Compiles the GPU kernels for AMD's cards, with the clang inside the ziglang package. Used by setup.py.

    python kernels/build_gpu.py [--only fast|safe] [gfx1201 ...]

rebuilds them in place."""

import argparse
import gzip
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parent
IN_PLACE = FOLDER.parent / "localspec/backends/gpu"

# These have the same instructions and registers, so the first one's assembly serves them all.
ARCHITECTURES = ("gfx1201", "gfx1200")
VARIANTS = ("fast", "safe")

_DEVICE_FLAGS = (
    *("-x", "hip", f"--offload-arch={ARCHITECTURES[0]}", "--cuda-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-nostdinc", "-isystem", str(FOLDER / "gpu/primitives/include")),
    *("-std=c++20", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-mcode-object-version=5", "-cuid=localspec"),
    *("-Wall", "-Wextra"),
)


class BuildError(Exception):
    """A compiler is missing, or it failed."""


def build(output: Path, architectures: Sequence[str] = ARCHITECTURES, variants: Sequence[str] = VARIANTS) -> None:
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as name:
        scratch = Path(name)
        with ThreadPoolExecutor(os.cpu_count()) as workers:
            jobs = [workers.submit(build_variant, scratch, variant, architectures) for variant in variants]
            jobs.append(workers.submit(_build_launch_loop, scratch))
        for built in [path for job in jobs for path in job.result()]:
            built.replace(output / built.name)


def build_variant(
    folder: Path, variant: str, architectures: Sequence[str], source: Path = FOLDER / "gpu/kernels.hip"
) -> list[Path]:
    """Returns the files that are to be kept."""
    compiled = folder / f"{variant}.s"
    _zig("clang", *_DEVICE_FLAGS, *(["-DLS_SAFE"] if variant == "safe" else []), "-S", source, "-o", compiled)
    assembly = compiled.read_text()
    kept = []
    for architecture in architectures:
        stem = folder / f"kernels_{architecture}_{variant}"
        text, unlinked, linked = (stem.with_suffix(suffix) for suffix in (".s", ".o", ".hsaco"))
        text.write_text(assembly.replace(f"amdhsa--{ARCHITECTURES[0]}", f"amdhsa--{architecture}"))
        _zig("clang", "-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-c", text, "-o", unlinked)
        _zig("ld.lld", "-shared", "--no-undefined", unlinked, "-o", linked)
        kept.append(linked)
    if variant == "fast":
        kept.append(folder / "kernels_fast.s.gz")
        kept[-1].write_bytes(gzip.compress(assembly.encode(), compresslevel=6, mtime=0))
    return kept


def copy_sources(output: Path) -> None:
    """For the CUDA build on first use, and for the declarations that the host reads."""
    shutil.rmtree(output / "sources", ignore_errors=True)
    host_only = shutil.ignore_patterns("cpu", "gpu_host", "testing", "__pycache__", "*.py")
    shutil.copytree(FOLDER, output / "sources", ignore=host_only)


def _build_launch_loop(folder: Path) -> list[Path]:
    library = folder / "launch_loop.so"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    _run(*compiler, "-O2", "-Wall", "-fPIC", "-shared", *sorted(FOLDER.glob("gpu_host/*.cpp")), "-o", library)
    return [library]


def _zig(*arguments: str | Path) -> None:
    package = find_spec("ziglang")
    if package is None or package.origin is None:
        raise BuildError("The GPU kernels are compiled by the ziglang package, which is missing. Install it with pip.")
    _run(Path(package.origin).with_name("zig"), *arguments)


def _run(program: str | Path, *arguments: str | Path) -> None:
    try:
        subprocess.run([program, *arguments], check=True)
    except OSError as error:
        raise BuildError(f"{program} cannot be run: {error.strerror}.") from None
    except subprocess.CalledProcessError:
        raise BuildError(f"{Path(program).name} could not build {Path(arguments[-1]).name}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description="Rebuilds the GPU kernels in place.")
    parser.add_argument("architectures", nargs="*", metavar="ARCHITECTURE", help=" or ".join(ARCHITECTURES))
    parser.add_argument("--only", choices=VARIANTS, help="Build one variant.")
    options = parser.parse_args()
    if unknown := set(options.architectures) - set(ARCHITECTURES):
        parser.error(f"there are no kernels for {', '.join(sorted(unknown))}")
    try:
        build(IN_PLACE, options.architectures or ARCHITECTURES, [options.only] if options.only else VARIANTS)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
