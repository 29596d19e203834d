"""The constants and plain structs of kernels/abi.h, which is their one source.

Front ends import these too, so the header is scanned here, and not parsed by cffi, which takes a hundred times longer.
"""

import re
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parents[1]
_PACKAGED = _PACKAGE / "backends/gpu/sources"  # a wheel's copy of kernels/; an editable install has the folder itself
KERNEL_SOURCES = _PACKAGED if _PACKAGED.is_dir() else _PACKAGE.parent / "kernels"

_HEADER = re.sub(r"//.*", "", (KERNEL_SOURCES / "abi.h").read_text())
CONSTANTS = {name: int(value) for name, value in re.findall(r"\bLS_(\w+) = (\d+)", _HEADER)}
_STRUCTS = {name: body for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", _HEADER)}


def dtype(c_type: str) -> np.dtype[np.void]:
    """Of a struct of numbers, arrays and other such structs, laid out as in C."""
    fields = []
    for kind, name, sides in re.findall(r"(\S+) (\w+)(\S*);", _STRUCTS[c_type]):
        item = dtype(kind) if kind in _STRUCTS else np.dtype("float32" if kind == "float" else kind.removesuffix("_t"))
        fields.append((name, item, tuple(CONSTANTS[side] for side in re.findall(r"\[LS_(\w+)\]", sides))))
    return np.dtype(fields, align=True)
