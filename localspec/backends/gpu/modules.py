"""The files that installing builds, and the source that they come from."""

import gzip
from functools import cache
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.program.abi import KERNEL_SOURCES

ARCHITECTURES = ("gfx1201", "gfx1200")
# Variants that the safe build lacks, and its kernel that gives their bits.
SAFE_INSTEAD = {"gemv_deep": "gemv", "gemv_cached": "gemv"}

_FOLDER = Path(__file__).parent
_DECLARATIONS = ("abi.h", "gpu/probe_arguments.h", "gpu/matmul_arguments.h", "gpu/arguments.h")


def installed(name: str) -> Path:
    if not (_FOLDER / name).is_file():
        raise LocalspecError(f"The GPU back end's {name} is missing. Install localspec again.")
    return _FOLDER / name


def code_object_path(architecture: str, safe: bool) -> Path:
    return installed(f"kernels_{architecture}_{'safe' if safe else 'fast'}.hsaco")


def assembly() -> str:
    """Of the fast kernels. It is the same for each architecture."""
    return gzip.decompress(installed("kernels_fast.s.gz").read_bytes()).decode()


def source_files() -> list[Path]:
    """All that the GPU kernels are compiled from."""
    root = KERNEL_SOURCES
    files = [*root.glob("*"), *(root / "formats").rglob("*"), *(root / "gpu").rglob("*")]
    return sorted(path for path in files if path.suffix in (".h", ".hip"))


@cache
def declarations() -> str:
    """The kernels' argument structs and what they refer to, for cffi."""
    paths = [path for name in _DECLARATIONS if (path := KERNEL_SOURCES / name).exists()]
    lines = [line for path in paths for line in path.read_text().splitlines(keepends=True)]
    return "".join(line for line in lines if not line.startswith("#"))
