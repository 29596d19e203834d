"""Turns a message's parts into text and images. Clients resend their history, so an old part must not fail it."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from localspec.engine.requests import Image
from localspec.server.errors import ApiError, unreadable
from localspec.server.protocols.inline import Inline
from localspec.server.refusals import Repeats

Json = dict[str, Any]
Content = str | list[Json] | None

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = ("image_url", "input_image", "image")
_FILE_PARTS = ("file", "input_file", "document")
_MOST_LOGGED = 8

log = logging.getLogger(__name__)
log.addFilter(Repeats())


class Omissions:
    """Unsupported content and tools in one request. Each gets a note in the prompt; the log gets a summary."""

    def __init__(self) -> None:
        self._kinds: dict[str, None] = {}
        self._tools: dict[str, None] = {}

    def content(self, kind: str, cause: str = "you cannot read it") -> str:
        self._kinds[name := _plain(kind)] = None
        return f"[Content of type {name} was left out here: {cause}.]"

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


def newest(roles: Sequence[str]) -> int | None:
    """The index of the message that the user has only now sent, if any. `roles` leave out a turn to be continued."""
    turns = [at for at, role in enumerate(roles) if role not in ("system", "developer")][-2:]
    last = [roles[at] for at in turns]
    # Agents pass on a tool's image in a user's message after the result, as that is where every API allows one.
    return turns[-1] if last[-1:] == ["user"] and last[0] != "tool" else None


def content_of(content: object, role: str, param: str, omissions: Omissions | None) -> str | list[str | Image]:
    """Without `omissions`, what cannot be read is refused: the user has only now sent it, and would be misled."""
    parts = list(_parts(content, param, omissions, sees=role in ("user", "tool")))
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def text_of(content: object, param: str, omissions: Omissions | None) -> str:
    return "\n".join(map(str, _parts(content, param, omissions, sees=False)))


def _parts(content: object, param: str, omissions: Omissions | None, *, sees: bool) -> Iterator[str | Image]:
    for part in content or [""] if isinstance(content, list) else [content or ""]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or ("image_url" if "image_url" in part else "text"))
        source, file = (each if isinstance(each := part.get(key), dict) else part for key in ("source", "file"))
        labels = (part.get("title"), file.get("filename"), part.get("source"), part.get("context"))
        names = [each for each in labels if isinstance(each, str)]
        inline = _inline(part, source, file)
        if kind in _TEXT_PARTS:
            if not isinstance(text := part.get(_TEXT_PARTS[kind]) or "", str):
                raise ApiError(400, f"The text of a part of {param} must be a string.", param)
            yield text
        elif kind == "document" and source.get("type") == "text":
            yield from (*names, text_of(source.get("data"), param, omissions))
        elif kind == "search_result" or (kind == "document" and source.get("type") == "content"):
            yield from (*names, *_parts(source.get("content"), param, omissions, sees=sees))
        elif kind in _FILE_PARTS and (text := _text_file(inline)) is not None:
            yield from (*names, text)
        elif sees and kind in _IMAGE_PARTS:
            yield _image(inline, kind, param, omissions)
        elif sees and kind in _FILE_PARTS and inline.is_image:
            yield from (*names, _image(inline, kind, param, omissions))
        elif omissions:
            yield omissions.content(kind)
        else:
            cause = "is not supported: localspec reads only text and images, as inline base64 data. Leave it out."
            raise unreadable(f"Content of type {kind[:40]} {cause}", param, kind, f"Content of type … {cause}")


def _inline(part: Json, source: Json, file: Json) -> Inline:
    link = part.get("image_url")
    urls = (link.get("url") if isinstance(link, dict) else link, source.get("url"), file.get("file_url"))
    data = source.get("data") or file.get("file_data")
    return Inline(data, is_base64=True) if data else Inline(next(filter(None, urls), None))


def _text_file(inline: Inline) -> str | None:
    with suppress(ValueError):
        return inline.data().decode("utf-8-sig") if inline.is_text else None
    return None


def _image(inline: Inline, kind: str, param: str, omissions: Omissions | None) -> Image | str:
    try:
        return Image(inline.data(), is_new=omissions is None, name=f"at {param}")
    except ValueError as error:
        if omissions:
            return omissions.content(kind, str(error))
        cause = f"cannot be read, because {error}. Send it as data:image/png;base64,DATA."
        raise unreadable(f"The image at {param} {cause}", param, "image", f"The image at … {cause}") from None


def _plain(kind: str) -> str:
    """The client chose it, so only what looks like a type's name goes into the prompt and the log."""
    return kind if re.fullmatch(r"[a-z][a-z0-9_]{0,39}", kind) else "unknown"
