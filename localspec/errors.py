"""Errors that a user can act on."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_GIST_CHARACTERS = 400


def gist_of(message: str, maker: FrameType) -> str:
    """The message with "…" for whatever was filled into it, such as a request's text. So a log may hold it.

    It keeps only phrases that are literals of the function that made the message, or of that function's caller.
    """
    literals = (*maker.f_code.co_consts, *(maker.f_back.f_code.co_consts if maker.f_back else ()))
    phrases = [each for each in literals if isinstance(each, str) and " " in each and re.search("[a-z]{2}", each)]
    gist, rest = "", message[: 10 * _GIST_CHARACTERS]
    while found := [(rest.find(phrase), -len(phrase), phrase) for phrase in phrases if phrase in rest]:
        start, _, phrase = min(found)
        gist, rest = gist + "…" * bool(start) + phrase, rest[start + len(phrase) :]
        phrases.remove(phrase)
    if not gist:
        return f"See {maker.f_globals.get('__name__')}.{maker.f_code.co_qualname}."
    return " ".join((gist + ("…" if rest.strip(".") else rest[:1])).split())[:_GIST_CHARACTERS]


class LocalspecError(Exception):
    """One or two lines that name the cause and the cure. Front ends show them without a traceback."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.gist = gist_of(str(arguments[0]) if arguments else "", sys._getframe(1))  # pickle carries it along


class DeviceLostError(LocalspecError):
    """A kernel has faulted. The runtime refuses all later work, so only another process can use the card."""


class ContextOverflowError(LocalspecError):
    """The prompt leaves no room in the context for a reply."""


class ImageError(LocalspecError):
    """An image cannot be seen: it is damaged or past a limit, or the model has no vision tower."""

    image_name = ""  # as in Image.name, if one image is at fault


# What is shown without a traceback.
USER_ERRORS = (LocalspecError, OSError, MemoryError)
# What code raises as it picks apart another program's JSON, if that has another shape than it expects.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@contextmanager
def malformed_as(message: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED:
        raise LocalspecError(message) from None
