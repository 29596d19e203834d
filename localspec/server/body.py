"""Reads a request's JSON within the server's limits, and writes the answer's."""

import asyncio
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from localspec.server.errors import ApiError
from localspec.server.large_bodies import Share, lift_files
from localspec.server.settings import MAX_CONTAINERS, MAX_NESTING, MAX_TEXT_BYTES, MAX_VALUES

Model = TypeVar("Model", bound="Fields")
Result = TypeVar("Result")

SILENCE_SECONDS = 60.0  # in the midst of a body that has a share of the budget

_UNION_MEMBER = re.compile(r"^(str|int|float|bool)$|^_|\[")  # pydantic puts types in a field's path
# Finds every lone surrogate. It may also match some that are paired.
_HALF_A_PAIR = re.compile(r"\\ud(?:[89ab]..(?!\\ud[c-f])|[c-f](?<![^\\]\\ud[89ab]..\\ud.))", re.IGNORECASE)
_LEGACY_CHARSET = re.compile(r'charset="?(iso-8859-1|latin-?1|(?:windows-|cp)125[0-8])\b', re.IGNORECASE)
_SLICE = 1 << 16  # small enough not to hold up the event loop

# One thread, so that large bodies take their memory one at a time, and the event loop goes on meanwhile.
_large_bodies = ThreadPoolExecutor(max_workers=1, thread_name_prefix="bodies")


def _fail_fast(schema: object) -> None:
    """An error takes about a kilobyte, and there would be one for each item and each member of a union."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [value for key, value in schema.items() if key != "default"]
    for child in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(child)


class Fields(BaseModel):
    """Unknown fields are harmless, and null is the same as absent. A list or a dict is given up at its first error."""

    model_config = ConfigDict(extra="allow")
    MOST_BYTES: ClassVar[int] = MAX_TEXT_BYTES  # of a body

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        """Being Python, it also lets other threads run during a long validation."""
        if isinstance(given, dict) and None in given.values():
            return {name: value for name, value in given.items() if value is not None}
        return given

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> Any:
        _fail_fast(schema := handler(source))
        return schema


class JsonAnswer(JSONResponse):
    def render(self, content: object) -> bytes:
        """ASCII, because a call's arguments may hold a lone surrogate, which UTF-8 cannot encode."""
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


async def read_body(request: Request, model: type[Model]) -> Model:
    return await read_body_and(request, model, lambda body: body)


async def read_body_and(request: Request, model: type[Model], use: Callable[[Model], Result]) -> Result:
    """Whatever the Content-Type, so that `curl -d` works. The Origin check is what keeps web pages out.

    `use` is further work that grows with the body. It may run on another thread, and gives all that is to be kept.
    """
    coding = request.headers.get("content-encoding", "").lower()
    charset = _LEGACY_CHARSET.search(request.headers.get("content-type", ""))
    data, share = bytearray(), Share()

    def admit(size: int) -> None:
        _require_size(size, model.MOST_BYTES)
        share.grow(size)

    def parsed() -> dict[str, Any]:
        rest, files = lift_files(data) if share.size else (bytes(data), ())
        data.clear()
        return parse_json(rest, charset[1] if charset else None, files)

    def work() -> Result:
        result = use(_validate(model, parsed()))
        if share.size:
            share.pass_to(result)
        return result

    try:
        admit(int(request.headers.get("content-length", 0)))
        async with asyncio.timeout(None) as silence:
            _wait_for_more(silence, share)
            async for chunk in request.stream():
                admit(len(data) + len(chunk))
                data += chunk
                _wait_for_more(silence, share)
        if coding:
            data = await _off_the_loop(lambda: _decompress(data, coding, model.MOST_BYTES))
            admit(len(data))
        return await _off_the_loop(work) if len(data) > _SLICE else work()
    except BaseException as error:
        data, share.size = bytearray(), 0  # this frame may outlive it
        if isinstance(error, TimeoutError):
            raise ApiError(408, f"No more of the body came for {SILENCE_SECONDS:g} s. Send it again.") from None
        raise


def _wait_for_more(silence: asyncio.Timeout, share: Share) -> None:
    if share.size:
        silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)


async def _off_the_loop(work: Callable[[], Result]) -> Result:
    def outcome() -> Result | ApiError:
        try:
            return work()
        except ApiError as error:  # its frames hold the parsed body, and in a future they would be part of a cycle
            error.__context__ = None
            return error.with_traceback(None)

    if isinstance(result := await asyncio.wrap_future(_large_bodies.submit(outcome)), ApiError):
        raise result
    return result


def parse_body(data: bytes, model: type[Model]) -> Model:
    return _validate(model, parse_json(data))


def parse_json(data: bytes | bytearray, charset: str | None = None, files: Iterable[str] = ()) -> dict[str, Any]:
    """`charset` counts only for what is not Unicode, as clients often label UTF-8 with their library's default.

    `files` take the places of its NaNs. Any other NaN is one too many.
    """
    text, lifted = _decode(data, charset), iter(files)
    _require_few_values(text)
    try:
        body = json.loads(text, parse_constant=lambda name: next(lifted, None) or finite(name), parse_float=finite)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The request is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The request must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if type(child) is dict or type(child) is list]
    if level:
        raise _too_deep()
    return dict(_mended(body)) if _HALF_A_PAIR.search(text) else body


def finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a finite number")
    return value


def _mended(value: Any) -> Any:
    """Without lone surrogates. JavaScript leaves one where it cuts a string short."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {_mended(key): _mended(each) for key, each in value.items()}
    return [*map(_mended, value)] if isinstance(value, list) else value


def _require_size(size: int, most: int) -> None:
    if size > most:
        raise ApiError(413, f"The request is larger than {most >> 20} MiB. Shorten it.")


def _too_deep() -> ApiError:
    return ApiError(400, f"The request is nested more than {MAX_NESTING} levels deep. Flatten it.")


def _decompress(data: bytearray, coding: str, most: int) -> bytearray:
    if coding in ("identity", "utf-8", "utf8"):  # Apache's HttpClient invites a charset here
        return data
    if coding not in ("gzip", "x-gzip", "deflate"):
        raise ApiError(415, f"The Content-Encoding {coding[:40]} is not supported. Use gzip, deflate or none.")
    try:
        size = 0
        for piece in _inflated(data, coding):  # so that too large a body takes no memory
            _require_size(size := size + len(piece), most)
    except (OSError, EOFError, zlib.error):
        raise ApiError(400, "The request's body is damaged, or not compressed as its Content-Encoding says.") from None
    plain = bytearray()
    for piece in _inflated(data, coding):
        plain += piece
    return plain


def _inflated(data: bytearray, coding: str) -> Iterator[bytes]:
    if coding != "deflate":
        yield from iter(partial(gzip.GzipFile(fileobj=io.BytesIO(data)).read, _SLICE), b"")
        return
    stream = zlib.decompressobj()
    for start in range(0, len(data), 1024):  # each gives a megabyte at most
        yield stream.decompress(data[start : start + 1024])
        if stream.eof:
            return


def _decode(data: bytes | bytearray, charset: str | None) -> str:
    for encoding in filter(None, [json.detect_encoding(data), charset]):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            position = error.start
    raise ApiError(
        400,
        f"The request is not valid JSON in UTF-8: byte {position} is in another encoding. Send UTF-8, in PowerShell "
        "with -ContentType 'application/json; charset=utf-8'.",
    )


def _require_few_values(text: str) -> None:
    """Before parsing, which makes 70 bytes of each `{},`. It counts the punctuation that is outside strings."""
    if len(text) <= MAX_CONTAINERS:
        return
    values = containers = 0
    in_string, escape = False, ""
    for start in range(0, len(text), _SLICE):
        part = (escape + text[start : start + _SLICE]).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if part.endswith("\\") else ""
        pieces = part.split('"')
        outside = "".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
        values += outside.count(",") + outside.count(":")
        containers += outside.count("[") + outside.count("{")
        if containers > MAX_CONTAINERS:
            raise ApiError(400, f"The request has more than {MAX_CONTAINERS:,} JSON objects and arrays. Shorten it.")
        if values > MAX_VALUES:
            raise ApiError(400, f"The request has more than {MAX_VALUES:,} JSON keys and values. Shorten it.")


def _validate(model: type[Model], body: dict[str, Any]) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as invalid:
        # Of a union's failures, the one that got furthest says most.
        error = max(invalid.errors(include_input=False), key=lambda each: len(each["loc"]))
    param = ".".join(step[:80] for step in map(str, error["loc"]) if not _UNION_MEMBER.search(step))
    gist = f"The field is not valid ({error['type']})."
    if "max_tokens" in param:  # see ApiError
        raise ApiError(400, f"The output cap is not valid: {error['msg']}.")
    raise ApiError(400, f"{param} is not valid: {error['msg']}.", param, gist=gist)
