"""Turns a message's parts into text. Clients resend their history, so a part that cannot be read must not fail it."""

import base64
import logging
import re
from contextlib import suppress
from typing import Any

from localspec.server.errors import ApiError
from localspec.server.refusals import Repeats

Json = dict[str, Any]
Content = str | list[Json] | None

# Claude Code drops the file from its history when an error has these words.
_MEDIA_HINTS = {"image": " Could not process image.", "document": " Could not process PDF."}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEXT_FILE = re.compile(r"data:(?:text/[^,]*|application/json[^,]*);base64,(.*)", re.DOTALL)
_MOST_LOGGED = 8

log = logging.getLogger(__name__)
log.addFilter(Repeats())


class Omissions:
    """Unsupported content and tools in one request. Each gets a note in the prompt; the log gets a summary."""

    def __init__(self) -> None:
        self._kinds: dict[str, None] = {}
        self._tools: dict[str, None] = {}

    def content(self, kind: str) -> str:
        self._kinds[name := _plain(kind)] = None
        return f"[Content of type {name} was left out here: you cannot read it.]"

    def tool(self, kind: str) -> None:
        self._tools[_plain(kind)] = None

    def conclude(self, messages: list[Json]) -> list[Json]:
        """The messages, with the note about tools after their opening instructions."""
        for what, kinds in (("content", self._kinds), ("tools", self._tools)):
            if kinds:
                log.info("Left out %s that localspec lacks, of type %s", what, ", ".join([*kinds][:_MOST_LOGGED]))
        if not self._tools:
            return messages
        at = next(
            (at for at, each in enumerate(messages) if each["role"] not in ("system", "developer")), len(messages)
        )
        note = f"Tools of these types are not available here: {', '.join(self._tools)}."
        return [*messages[:at], {"role": "system", "content": note}, *messages[at:]]


def text_of(content: object, param: str, omissions: Omissions | None) -> str:
    """Without `omissions`, what cannot be read is refused: the user has only now sent it, and would be misled."""
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or "text")
        if kind in _TEXT_PARTS:
            text = part.get(_TEXT_PARTS[kind]) or ""
            if not isinstance(text, str):
                raise ApiError(400, f"The text of a part of {param} must be a string.", param)
        elif (text := _attached_text(kind, part, param, omissions)) is None:
            if omissions is None:
                message = f"Content of type {kind[:40]} is not supported: localspec reads only text. Leave it out."
                raise ApiError(400, message + _MEDIA_HINTS.get(kind, ""), param, "unsupported_content")
            text = omissions.content(kind)
        texts.append(text)
    return "\n".join(texts)


def _attached_text(kind: str, part: Json, param: str, omissions: Omissions | None) -> str | None:
    """A document, a file or a search result that is text, under its name."""
    source, file = (each if isinstance(each := part.get(key), dict) else part for key in ("source", "file"))
    text = None
    if kind == "document" and source.get("type") == "text":
        text = text_of(source.get("data"), param, omissions)
    elif kind == "search_result" or (kind == "document" and source.get("type") == "content"):
        text = text_of(source.get("content"), param, omissions)
    elif kind in ("file", "input_file") and (found := _TEXT_FILE.fullmatch(str(file.get("file_data")))):
        with suppress(ValueError):
            text = base64.b64decode(found[1]).decode("utf-8-sig")
    labels = (part.get("title"), file.get("filename"), part.get("source"), part.get("context"))
    return None if text is None else "\n".join([*(each for each in labels if isinstance(each, str)), text])


def _plain(kind: str) -> str:
    """The client chose it, so only what looks like a type's name goes into the prompt and the log."""
    return kind if re.fullmatch(r"[a-z][a-z0-9_]{0,39}", kind) else "unknown"
