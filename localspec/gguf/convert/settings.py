"""A checkpoint's JSON files, read by type."""

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from localspec.errors import LocalspecError
from localspec.gguf.metadata import LARGEST_AMOUNT

Value = TypeVar("Value")
Default = TypeVar("Default")

# GGUF keys to write. An int is stored as u32, and a float as f32.
Keys = dict[str, Any]

_REQUIRED: Any = object()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise LocalspecError(f"{path} is missing. Name a folder that holds a whole Hugging Face checkpoint.") from None
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}.") from None


def damaged(path: Path, cause: str) -> LocalspecError:
    return LocalspecError(f"{path} is damaged: {cause}. Download it again.")


def unsupported(path: Path, feature: str) -> LocalspecError:
    return LocalspecError(f"{path} uses {feature}, which localspec cannot convert. Choose another model.")


class Settings:
    """One JSON object. A null counts as an absent key."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self.values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def load(cls, path: Path, *, optional: bool = False) -> Self:
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"it is not JSON ({error})") from None
        if not isinstance(values, dict):
            raise damaged(path, "it holds no JSON object")
        return cls(path, values)

    @overload
    def get(self, key: str, kind: type[Value]) -> Value: ...
    @overload
    def get(self, key: str, kind: type[Value], default: Default) -> Value | Default: ...
    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise damaged(self.path, f"it lacks {key}")
            return default
        value = self.values[key]
        if kind is float and type(value) in (int, float):
            if not abs(value) <= LARGEST_AMOUNT:
                raise damaged(self.path, f"{key} is {reprlib.repr(value)}")
            return float(value)
        if type(value) is not kind:
            raise damaged(self.path, f"{key} is {reprlib.repr(value)}, not of type {kind.__name__}")
        return value

    def size(self, key: str, default: int = _REQUIRED, *, most: int = 2**31 - 1) -> int:
        size = self.get(key, int, default)
        if not 0 < size <= most:
            raise damaged(self.path, f"{key} is {reprlib.repr(size)}")
        return size

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        number = self.get(key, float, default)
        if number < 1 / LARGEST_AMOUNT:
            raise damaged(self.path, f"{key} is {number}")
        return number

    def section(self, key: str) -> "Settings":
        """A nested object; empty when absent."""
        return Settings(self.path, self.get(key, dict, {}))

    def sections(self, key: str) -> list["Settings"]:
        """A list of objects; empty when absent."""
        items: list[Any] = self.get(key, list, [])
        if not all(isinstance(item, dict) for item in items):
            raise damaged(self.path, f"{key} is not a list of objects")
        return [Settings(self.path, item) for item in items]
