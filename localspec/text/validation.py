"""Checks a finished value against its schema with `jsonschema`, for what a grammar cannot promise."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import count, islice
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from localspec.text.parts import Schema

_MOST_REFERENCES = 200_000  # followed for one value. A chain of allOf can double them at each link
_DIALECTS = (Draft202012Validator, Draft7Validator, Draft4Validator)  # few schemas say which they are in


def field_name(path: Iterable[object]) -> str:
    return ".".join(" ".join(str(step)[:40].splitlines()) for step in path)


def violation(root: Schema, value: object, subschemas: list[object] | None = None) -> str | None:
    """The keyword that the value breaks, and where. It must obey the root, or else all the given parts of it."""
    for error in _errors(root, value, subschemas, most=1):
        return f"{error.validator or 'false'} at {field_name(error.absolute_path) or 'the top'}"
    return None


def paths_of_repeats(root: Schema, value: object) -> set[tuple[str | int, ...]]:
    """The paths of the arrays in the value that break uniqueItems."""
    errors = _errors(root, value)
    for error in errors:
        errors += error.context or ()  # why each alternative of an anyOf failed
    return {tuple(error.absolute_path) for error in errors if error.validator == "uniqueItems"}


def _errors(
    root: Schema, value: object, subschemas: list[object] | None = None, most: int | None = None
) -> list[ValidationError]:
    """Empty if no dialect can read the schema, or if it is too deep to follow: the grammar is then trusted."""
    root = {keyword: part for keyword, part in root.items() if keyword != "$schema"}
    for dialect in _DIALECTS:
        with suppress(Exception):  # whatever a malformed schema sets off
            # With no registry of its own, jsonschema would fetch a remote $ref.
            validator = _bounded(dialect)(root, registry=Registry())
            if subschemas is not None:
                validator = validator.evolve(schema={"allOf": subschemas})
            return list(islice(validator.iter_errors(value), most))
    return []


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
