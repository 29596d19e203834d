"""What the built code says of each kernel: its resources, its arguments and its instructions."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection


@dataclass(frozen=True)
class Argument:
    kind: str  # by_value, or hidden_* for those that the runtime fills in
    offset: int
    size: int


@dataclass(frozen=True)
class KernelInfo:
    name: str
    vgprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int  # a lane
    vgpr_spills: int
    sgpr_spills: int
    most_threads: int
    wave_size: int
    arguments: tuple[Argument, ...]


def read_kernels(path: Path) -> dict[str, KernelInfo]:
    with path.open("rb") as file:
        sections = [each for each in ELFFile(file).iter_sections() if isinstance(each, NoteSection)]
        notes = [note for section in sections for note in section.iter_notes()]
    [metadata] = [note["n_descdata"] for note in notes if note["n_name"] == "AMDGPU"]
    return {kernel[".name"]: _kernel_info(kernel) for kernel in msgpack.unpackb(metadata)["amdhsa.kernels"]}


def split_assembly(assembly: str) -> dict[str, list[str]]:
    """The labels (which end in a colon) and instructions of each function, without comments and directives."""
    functions = {}
    for name, body in re.findall(r"^(\w+):\s*; @\1$(.*?)^\.Lfunc_end", assembly, re.MULTILINE | re.DOTALL):
        lines = (" ".join(line.partition(";")[0].split()) for line in body.splitlines())
        functions[name] = [line for line in lines if line and (line.endswith(":") or not line.startswith("."))]
    return functions


def _kernel_info(kernel: dict[str, Any]) -> KernelInfo:
    return KernelInfo(
        name=kernel[".name"],
        vgprs=kernel[".vgpr_count"],
        sgprs=kernel[".sgpr_count"],
        lds_bytes=kernel[".group_segment_fixed_size"],
        scratch_bytes=kernel[".private_segment_fixed_size"],
        vgpr_spills=kernel[".vgpr_spill_count"],
        sgpr_spills=kernel[".sgpr_spill_count"],
        most_threads=kernel[".max_flat_workgroup_size"],
        wave_size=kernel[".wavefront_size"],
        arguments=tuple(Argument(each[".value_kind"], each[".offset"], each[".size"]) for each in kernel[".args"]),
    )
