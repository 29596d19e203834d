"""A TOML file that a person edits, read by type, with errors that name the file and the key."""

import codecs
import math
import re
import reprlib
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from localspec.errors import LocalspecError
from localspec.files.suggestions import suggest
from localspec.hub.sampler_settings import missed_bound


@dataclass(frozen=True)
class TomlTable:
    """Getters return None for an absent key."""

    path: Path
    values: dict[str, Any]
    prefix: str = ""  # the keys that lead to this table, each followed by a dot

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
            return cls(path, tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
        except OSError as error:
            raise LocalspecError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise LocalspecError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise LocalspecError(f"{path} is not valid TOML: {error}. {_cure(text, str(error))}") from None

    def error(self, key: str, problem: str) -> LocalspecError:
        return LocalspecError(f"{self.path}: {self._dotted(key)} {problem}")

    def allow_only(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                raise self.error(key, f"is not a known key. {suggest(key, known)}")

    def table(self, key: str) -> "TomlTable":
        """Empty when absent."""
        return TomlTable(self.path, self._typed(key, {dict}, "a table") or {}, f"{self._dotted(key)}.")

    def text(self, key: str) -> str | None:
        value: str | None = self._typed(key, {str}, "text in quotes")
        if value is not None and not value.strip():
            raise self.error(key, "is empty. Give it a value, or remove it.")
        return value and value.strip()

    def texts(self, key: str) -> list[str] | None:
        """One string counts as a list of one."""
        expected = 'a list such as ["name"]'
        value = self._typed(key, {list, str}, expected)
        if value is None:
            return None
        items = [value] if isinstance(value, str) else value
        if not all(isinstance(item, str) and item.strip() for item in items):
            raise self._unexpected(key, expected)
        return [item.strip() for item in items]

    def integer(self, key: str, lowest: float, highest: float = math.inf) -> int | None:
        value: int | None = self._typed(key, {int}, "a whole number")
        if value is not None and (bound := missed_bound(value, lowest, highest)):
            raise self._unexpected(key, bound)
        return value

    def number(self, key: str, lowest: float, highest: float) -> float | None:
        value = self._typed(key, {int, float}, "a number")
        if value is None:
            return None
        if isinstance(value, float) and not math.isfinite(value):
            raise self._unexpected(key, "a finite number")
        if bound := missed_bound(value, lowest, highest):
            raise self._unexpected(key, bound)
        return float(value)

    def _typed(self, key: str, types: set[type], expected: str) -> Any:
        if key in self.values and type(self.values[key]) not in types:
            raise self._unexpected(key, expected)
        return self.values.get(key)

    def _unexpected(self, key: str, expected: str) -> LocalspecError:
        return self.error(key, f"should be {expected}, not {reprlib.repr(self.values[key])}.")

    def _dotted(self, key: str) -> str:
        return self.prefix + (key if key.replace("-", "_").isidentifier() else repr(key))


def _cure(text: str, error: str) -> str:
    """Web pages and word processors put in characters that look like the right ones."""
    place, lines = re.search(r"at line (\d+)", error), text.splitlines()
    line = "".join(lines[int(place[1]) - 1 :][:1]) if place else ""
    if "\xa0" in line:
        return "That line has a no-break space: type a plain one."
    return "That line has curly quotes: type straight ones." if re.search("[“”‘’]", line) else "Correct that line."
