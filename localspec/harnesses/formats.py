"""Reads and writes harnesses' files, keeping their comments and their order where the format has any."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from tomlkit.exceptions import TOMLKitError

SYNTAX_ERRORS = (ValueError, YAMLError, TOMLKitError)


@dataclass(frozen=True)
class Format:
    name: str
    load: Callable[[str], Any]
    dump: Callable[[Any], str]


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    return yaml


def _dump_yaml(document: object) -> str:
    text = io.StringIO()
    _yaml().dump(document, text)
    return text.getvalue()


JSON = Format("JSON", json.loads, lambda document: json.dumps(document, indent=2, ensure_ascii=False) + "\n")
TOML = Format("TOML", tomlkit.parse, tomlkit.dumps)
YAML_FORMAT = Format("YAML", lambda text: _yaml().load(text), _dump_yaml)
