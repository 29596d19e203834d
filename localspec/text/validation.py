"""Checks a finished value against its schema with `jsonschema`, for what a grammar cannot promise."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import count
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from localspec.text.parts import Schema

_MOST_REFERENCES = 200_000  # followed for one value. A chain of allOf can double them at each link
_DIALECTS = (Draft202012Validator, Draft7Validator, Draft4Validator)  # few schemas say which they are in


def field_name(path: Iterable[object]) -> str:
    return ".".join(str(step)[:40] for step in path)


def violation(root: Schema, value: object, subschemas: list[object] | None = None) -> str | None:
    """The keyword that the value breaks, and where. It must obey the root, or else all the given parts of it.

    None too if no dialect can read the schema, or if it is too deep to follow. Then the grammar's word stands.
    """
    root = {keyword: part for keyword, part in root.items() if keyword != "$schema"}
    for dialect in _DIALECTS:
        with suppress(Exception):  # whatever a malformed schema sets off
            # With no registry of its own, jsonschema would fetch a remote $ref.
            validator = _bounded(dialect)(root, registry=Registry())
            if subschemas is not None:
                validator = validator.evolve(schema={"allOf": subschemas})
            if error := next(validator.iter_errors(value), None):
                return f"{error.validator or 'false'} at {field_name(error.absolute_path) or 'the top'}"
            return None
    return None


def json_violation(root: Schema, text: str) -> str | None:
    try:
        return violation(root, json.loads(text))
    except (ValueError, RecursionError):
        return "JSON's syntax"


def _bounded(dialect: Any) -> Any:
    followed = count()

    def follow(*arguments: object) -> Any:
        if next(followed) > _MOST_REFERENCES:
            raise RecursionError
        return dialect.VALIDATORS["$ref"](*arguments)

    return validators.extend(dialect, {"$ref": follow, "multipleOf": _multiple_of})  # type: ignore[no-untyped-call]


def _multiple_of(validator: Any, divisor: float, value: object, _: Schema) -> Iterator[ValidationError]:
    """In decimal, as both were written: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError("")
