"""Reads the built kernels: their registers and LDS, and the issue cycles of the blocks that LS_MARK labels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

from localspec.backends.gpu import modules

Mark = tuple[str, int]

RARE: Mark = ("rare", 0)

_MATRIX_CYCLES, _TRANSCENDENTAL_CYCLES = 16, 4
_TRANSCENDENTAL = re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_")
_FUNCTION = re.compile(r"^(\w+):\s*; @\1$(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_BLOCK_START = re.compile(r"^(?:\.L(BB\w+)|; %bb\.\d+):", re.MULTILINE)


@dataclass
class Block:
    label: str | None  # if a branch leads to it
    loop: str | None  # the header of the innermost loop around it
    heads_innermost_loop: bool
    marks: set[Mark] = field(default_factory=set)
    instructions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Loop:
    """One iteration of a loop, with both sides of every branch."""

    instructions: list[str]  # in the order of the assembly, without the rare blocks
    cycles: int
    rare_cycles: int  # of the blocks that are seldom entered


@cache
def read_metadata(code_object: Path) -> dict[str, dict[str, Any]]:
    """Each kernel's entry in the AMDGPU note, by name."""
    with code_object.open("rb") as file:
        sections = [each for each in ELFFile(file).iter_sections() if isinstance(each, NoteSection)]
        [note] = [note for section in sections for note in section.iter_notes() if note["n_name"] == "AMDGPU"]
    return {kernel[".name"]: kernel for kernel in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]}


def issue_cycles(instruction: str) -> int:
    """Scalar instructions issue beside the others. A dual instruction is one line, and so one cycle."""
    if instruction.startswith("v_wmma"):
        return _MATRIX_CYCLES // 2 if "_iu8" in instruction else _MATRIX_CYCLES
    if _TRANSCENDENTAL.match(instruction):
        return _TRANSCENDENTAL_CYCLES
    return 0 if instruction.startswith("s_") else 1


@cache
def marked_cycles(kernel: str, name: str, number: int = 0) -> int:
    """Of all the blocks with a mark."""
    return _cycles(_marked(kernel, (name, number)))


@cache
def marked_loop(kernel: str, name: str, number: int = 0, skipping: tuple[Mark, ...] = ()) -> Loop:
    """The innermost loop around a mark. Where that code is inlined in several places, the cheapest.

    `skipping` are the marks of blocks in it that are not entered.
    """
    loops = []
    for header in dict.fromkeys(block.loop for block in _marked(kernel, (name, number))):
        if header is None:
            raise LookupError(f"the mark {name} {number} of {kernel} is in no loop")
        blocks = [block for block in _kernels()[kernel] if block.loop == header and block.marks.isdisjoint(skipping)]
        usual = [block for block in blocks if RARE not in block.marks]
        lines = [line for block in usual for line in block.instructions]
        loops.append(Loop(lines, _cycles(usual), _cycles(blocks) - _cycles(usual)))
    return min(loops, key=lambda loop: loop.cycles)


def read_blocks(body: str) -> list[Block]:
    """The compiler's comments say which loop each block is in."""
    _, *parts = _BLOCK_START.split(body)
    blocks = []
    for label, text in zip(parts[::2], parts[1::2], strict=True):
        inside = re.search(r"in Loop: Header=(\w+)", text)
        loop = inside[1] if inside else label if "Loop Header" in text else None
        block = Block(label, loop, "Inner Loop Header" in text)
        block.marks = {(name, int(number, 0)) for name, number in re.findall(r"; mark (\w+) (\w+)", text)}
        lines = (" ".join(line.partition(";")[0].split()) for line in text.splitlines())
        block.instructions = [line for line in lines if line and not line.startswith(".")]
        blocks.append(block)
    return blocks


def read_kernel_blocks(assembly: str) -> dict[str, list[Block]]:
    return {name: read_blocks(body) for name, body in _FUNCTION.findall(assembly)}


@cache
def _kernels() -> dict[str, list[Block]]:
    return read_kernel_blocks(modules.assembly())


def _marked(kernel: str, mark: Mark) -> list[Block]:
    if blocks := [block for block in _kernels()[kernel] if mark in block.marks]:
        return blocks
    raise LookupError(f"{kernel} has no mark {mark[0]} {mark[1]}")


def _cycles(blocks: Iterable[Block]) -> int:
    return sum(issue_cycles(line) for block in blocks for line in block.instructions)
