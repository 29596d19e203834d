"""A GGUF file's keys, read by type."""

import reprlib
from collections.abc import KeysView
from pathlib import Path
from typing import Any, TypeVar, overload

from localspec.errors import LocalspecError

LARGEST_AMOUNT = 1e30  # of a real setting: fp32 holds it, and its inverse

Default = TypeVar("Default")

_REQUIRED: Any = object()


class Metadata:
    """Each getter raises an error that names the file and the key, unless an absent key has a default.

    Lists are shared with the caller, not copied: a vocabulary is large.
    """

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self._values = values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def keys(self) -> KeysView[str]:
        return self._values.keys()

    @overload
    def integer(self, key: str) -> int: ...
    @overload
    def integer(self, key: str, default: Default) -> int | Default: ...
    def integer(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._scalar(key, default, {int}, "an integer")

    @overload
    def number(self, key: str) -> float: ...
    @overload
    def number(self, key: str, default: Default) -> float | Default: ...
    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._scalar(key, default, {int, float}, "a number")
        return float(value) if key in self else value

    @overload
    def string(self, key: str) -> str: ...
    @overload
    def string(self, key: str, default: Default) -> str | Default: ...
    def string(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._scalar(key, default, {str}, "a string")

    @overload
    def flag(self, key: str) -> bool: ...
    @overload
    def flag(self, key: str, default: Default) -> bool | Default: ...
    def flag(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._scalar(key, default, {bool}, "true or false")

    @overload
    def strings(self, key: str) -> list[str]: ...
    @overload
    def strings(self, key: str, default: Default) -> list[str] | Default: ...
    def strings(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._list(key, default, {str}, "a list of strings")

    @overload
    def integers(self, key: str) -> list[int]: ...
    @overload
    def integers(self, key: str, default: Default) -> list[int] | Default: ...
    def integers(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._list(key, default, {int}, "a list of integers")

    @overload
    def numbers(self, key: str) -> list[float]: ...
    @overload
    def numbers(self, key: str, default: Default) -> list[float] | Default: ...
    def numbers(self, key: str, default: Any = _REQUIRED) -> Any:
        values = self._list(key, default, {int, float}, "a list of numbers")
        return list(map(float, values)) if key in self else values

    def flags(self, key: str, default: None) -> list[bool] | None:
        """Writers store these as bools or as integers."""
        values = self._list(key, default, {bool, int}, "a list of true and false")
        return None if values is None else list(map(bool, values))

    # Types are compared exactly, because a bool is an instance of int.

    def _scalar(self, key: str, default: Any, types: set[type], expected: str) -> Any:
        if key not in self:
            return self._absent(key, default)
        if type(self._values[key]) not in types:
            raise self._wrong_type(key, expected)
        return self._values[key]

    def _list(self, key: str, default: Any, types: set[type], expected: str) -> Any:
        if key not in self:
            return self._absent(key, default)
        values = self._values[key]
        if not isinstance(values, list) or not types.issuperset(map(type, values)):
            raise self._wrong_type(key, expected)
        return values

    def _absent(self, key: str, default: Any) -> Any:
        if default is _REQUIRED:
            raise LocalspecError(f"{self.path} lacks the key {key}. Download or convert the model again.")
        return default

    def _wrong_type(self, key: str, expected: str) -> LocalspecError:
        found = reprlib.repr(self._values[key])
        return LocalspecError(
            f"{self.path}: the key {key} should be {expected}, but is {found}. Use another GGUF of this model."
        )
