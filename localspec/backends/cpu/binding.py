"""Fills the C interface's structs from ops, field by field and by name."""

import re
from collections.abc import Callable
from typing import Any

from localspec.backends.cpu.library import Library
from localspec.program.operands import Matrix
from localspec.program.recorder import Program


class BoundProgram:
    """A program as the array of ops that ls_run takes. It owns the structs that the array points to."""

    def __init__(self, program: Program, library: Library, address_of: Callable[[object], int]) -> None:
        self._ffi, self._address_of = library.ffi, address_of
        self._arguments = []
        self.ops = self._ffi.new("ls_op[]", len(program.ops))
        for slot, op in zip(self.ops, program.ops, strict=True):
            name = "ls" + re.sub("(?=[A-Z])", "_", type(op).__name__).lower()
            self._arguments.append(self._ffi.new(f"{name}*", self._convert(op, self._ffi.typeof(name))))
            slot.kind, slot.arguments = getattr(library.calls, name.upper()), self._arguments[-1]

    def _convert(self, value: Any, ctype: Any) -> Any:
        if ctype.kind == "struct":
            fields = [] if value is None else ctype.fields
            return {name: self._convert(_field(value, name), field.type) for name, field in fields}
        if ctype.kind == "array":
            return [self._convert(item, ctype.item) for item in value]
        if ctype.kind == "pointer":
            return self._ffi.cast(ctype, 0 if value is None else self._address_of(value))
        return value


def _field(value: object, name: str) -> object:
    # One tensor can be both a table, read from the file, and a matrix, read from its packed copy.
    return value if isinstance(value, Matrix) and name == "packed" else getattr(value, name)
