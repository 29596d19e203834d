"""Asks llguidance whether any string matches a terminal."""

from functools import lru_cache

import llguidance

from localspec.text.grammar.lark import UnenforceableError

_BYTES = llguidance.LLTokenizer("byte")


@lru_cache(maxsize=1024)
def is_satisfiable(body: str) -> bool:
    """Compiles a terminal, or a %json, by itself, so that an error in it can name the field that caused it."""
    grammar = f'start: value "."\nvalue: {body}' if body.startswith("%json") else f'start: VALUE\nVALUE: ({body}) "."'
    matcher = llguidance.LLMatcher(_BYTES, grammar, log_level=0)
    matcher.compute_bitmask()
    cause = matcher.get_error()
    if cause and not cause.startswith("NoExtension") and "Unsatisfiable" not in cause:
        raise UnenforceableError("more than the grammar engine can compile")
    return not cause
