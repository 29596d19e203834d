"""Gives the text of an XML parameter the type that the tool's JSON schema asks for."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from localspec.text.parts import Schema

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())
_STRING = frozenset({"string"})
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_EMPTY = {"string": '""', "null": "null", "array": "[]", "object": "{}"}
_MOST_REFERENCES = 32


def resolved(schema: object, root: Schema) -> Schema:
    """The schema with its local references followed. Anything that is not a schema allows every value."""
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        reference = schema.get("$ref")
        if not (isinstance(reference, str) and reference.startswith("#")):
            return schema
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
    return {}


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema's anyOf and oneOf unfold into; the schema itself if it has none."""
    found: list[Schema] = []
    seen: set[int] = set()  # references may form a cycle
    waiting = [schema]
    while waiting:
        node = resolved(waiting.pop(), root)
        if id(node) in seen:
            continue
        seen.add(id(node))
        inner = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        if isinstance(inner, list) and "type" not in node:
            waiting += reversed(inner)
        else:
            found.append(node)
    return found


def declared_parameters(parameters: Schema) -> dict[str, Any]:
    tables = [branch.get("properties") for branch in branches(parameters, parameters)]
    return {key: schema for table in tables if isinstance(table, Mapping) for key, schema in table.items()}


def types_of(branch: Schema) -> frozenset[str]:
    declared = branch.get("type")
    if isinstance(declared, str | list):
        names = [declared] if isinstance(declared, str) else declared
        types = _ANY_TYPE.intersection(str(name).lower() for name in names)
        return types | {"null"} if branch.get("nullable") is True else types or _ANY_TYPE
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return frozenset(_TYPE_NAMES[type(value)] for value in values) if isinstance(values, list) else _ANY_TYPE


def parameter_types(parameters: Schema, key: str) -> frozenset[str]:
    return value_types(declared_parameters(parameters).get(key, parameters.get("additionalProperties")), parameters)


def value_types(schema: object, root: Schema) -> frozenset[str]:
    """A parameter that the schema does not describe is a string."""
    if not isinstance(schema, Mapping):
        return _STRING
    return frozenset().union(*map(types_of, branches(schema, root))) or _STRING


def definitions_for(schema: Schema, root: Schema) -> dict[str, Any]:
    """The root's definitions that the schema reaches; all of them if a reference does not plainly name one."""
    tables = {key: root[key] for key in ("$defs", "definitions") if isinstance(root.get(key), Mapping)}
    reached: dict[str, dict[str, Any]] = {key: {} for key in tables}
    waiting: list[object] = [schema]
    while waiting:
        node = waiting.pop()
        waiting += node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ()
        if isinstance(node, Mapping) and "$ref" in node:
            origin, table, name, *_ = [*str(node["$ref"]).split("/"), "", ""]
            if origin != "#" or name not in tables.get(table, ()):
                return tables
            if name not in reached[table]:
                waiting.append(reached[table].setdefault(name, tables[table][name]))
    return reached


def is_text(types: frozenset[str]) -> bool:
    return types == _STRING


def typed_json(text: str, types: frozenset[str]) -> str | None:
    """The value as JSON, or None to leave the parameter out.

    Text that fits none of the types stays a string, so that the tool's own check can tell the model what is wrong.
    """
    if not text.strip() and not (text and "string" in types):
        return next((empty for name, empty in _EMPTY.items() if name in types), None)
    # Where a string would do, only exact JSON is taken for something else.
    for read in (json.loads,) if "string" in types else (json.loads, _read_loosely):
        try:
            value = read(text.strip())
            if isinstance(value, float) and value.is_integer() and "number" not in types:
                value = int(value)
            name = _TYPE_NAMES.get(type(value))
            if name != "string" and (name in types or (name == "integer" and "number" in types)):
                written = json.dumps(value, ensure_ascii=False, allow_nan=False)
                written.encode()  # an escape may have spelled half a surrogate pair
                return written
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return json.dumps(text, ensure_ascii=False)


def _read_loosely(text: str) -> object:
    """Models also write Python's spellings."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[+-]?[0-9]+", text):
        return int(text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
