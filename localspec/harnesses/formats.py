"""The formats of harnesses' files. Settings are spliced into the text, so all other bytes stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tomli

from localspec.harnesses import json_text, toml_text, yaml_nodes, yaml_text
from localspec.harnesses.changes import KeyPath, changes, dotted, same, with_value


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[str], Any]
    put: Callable[[str, KeyPath, Any], str]

    def merged(self, text: str, settings: object) -> str:
        """Raises ValueError unless the result, parsed afresh, is the old data with only these settings changed."""
        try:
            data = self.read(text)
        except ValueError as error:
            raise ValueError(f"it is not valid {self.name}: {error}") from None
        for path, value in list(changes(data, settings)):
            text, data = self.put(text, path, value), with_value(data, path, value)
            if not self._reads_as(text, data):
                place = f"`{dotted(path)}`" if path else "the settings"
                raise ValueError(f"{place} cannot be set without changing more")
        return text

    def _reads_as(self, text: str, data: object) -> bool:
        try:
            return same(self.read(text), data)
        except ValueError:
            return False


JSON = Format("JSON", json_text.read, json_text.put)
TOML = Format("TOML", tomli.loads, toml_text.put)
YAML = Format("YAML", yaml_nodes.read, yaml_text.put)
