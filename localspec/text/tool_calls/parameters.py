"""Gives the text of an XML parameter the type that the tool's JSON schema asks for."""

import ast
import json
import re
import warnings
from collections.abc import Mapping

from localspec.text.schema import ANY_TYPE, SchemaReader, SchemaTooLargeError, type_of

_STRING = frozenset({"string"})
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_EMPTY = {"string": '""', "null": "null", "array": "[]", "object": "{}"}


class Parameter:
    """A parameter that the schema does not describe is a string."""

    def __init__(self, reader: SchemaReader, key: str) -> None:
        self._root = reader.root
        try:
            members = [branch.member(key) for branch in reader.branches([reader.root])]
            self._ways = [each for each in members if any(isinstance(schema, Mapping) for schema in each)]
            branches = [branch for way in self._ways for branch in reader.branches(way)]
            types = frozenset().union(*(each.types | {"null"} if each.nullable else each.types for each in branches))
        except SchemaTooLargeError:
            self._ways, types = [], ANY_TYPE
        self._types = types or _STRING
        self.is_text = self._types == _STRING

    def as_json(self, text: str, *, strict: bool) -> str | None:
        """The value as JSON, or None to omit the parameter.

        Text that fits none of the types stays a string, so that the tool's own check can tell the model what is wrong.
        """
        types = self._types
        if not text.strip() and not (text and "string" in types):
            return next((empty for name, empty in _EMPTY.items() if name in types), None)
        # Where a string would do, only exact JSON is taken for something else.
        for read in (json.loads,) if "string" in types else (json.loads, _read_loosely):
            try:
                value = read(text.strip())
                if isinstance(value, float) and value.is_integer() and "number" not in types:
                    value = int(value)
                kind = type_of(value)
                fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
                is_open = "string" in types and (strict or kind != "null")  # validation knows no `nullable`
                if fits and not (is_open and self._fits_only_as_text(text, value)):
                    written = json.dumps(value, ensure_ascii=False, allow_nan=False)
                    written.encode()  # raises if an escape gave a lone surrogate
                    return written
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
        return json.dumps(text, ensure_ascii=False)

    def _fits_only_as_text(self, text: str, value: object) -> bool:
        """Whether the schema accepts the text as a string, but rejects the value parsed from it."""
        from localspec.text.validation import violation  # slow to import, and most replies have no such parameter

        as_text, as_value = (any(not violation(self._root, each, way) for way in self._ways) for each in (text, value))
        return as_text and not as_value


def _read_loosely(text: str) -> object:
    """Models also write Python literals."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[+-]?[0-9]+", text):
        return int(text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
