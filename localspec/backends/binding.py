"""Fills the structs of the kernels' C interface from ops and operands, field by field and by name."""

from collections.abc import Callable
from typing import Any

from localspec.program.operands import Matrix, WeightRows


class Binder:
    def __init__(self, ffi: Any, address_of: Callable[[Any], int], expert_bytes: Callable[[WeightRows], int]) -> None:
        self._ffi, self._address_of, self._expert_bytes = ffi, address_of, expert_bytes

    def bind(self, value: Any, ctype: Any) -> Any:
        """What cffi takes as the initialiser of a `ctype`. None is null or zeros, and a dict names its fields."""
        if ctype.kind == "struct":
            if isinstance(value, dict):
                types = dict(ctype.fields)
                return {name: self.bind(item, types[name].type) for name, item in value.items()}
            fields = [] if value is None else ctype.fields
            return {name: self.bind(self._field(value, name), field.type) for name, field in fields}
        if ctype.kind == "array":
            return [self.bind(item, ctype.item) for item in value]
        if ctype.kind == "pointer":
            address = 0 if value is None else value if isinstance(value, int) else self._address_of(value)
            return self._ffi.cast(ctype, address)
        return value

    def _field(self, value: object, name: str) -> object:
        if isinstance(value, Matrix) and name == "packed":
            return value.source
        if isinstance(value, Matrix) and name == "expert_bytes":
            return self._expert_bytes(value.source)
        return getattr(value, name)
