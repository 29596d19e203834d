"""Reads a request's JSON within the server's limits, and writes the answer's."""

import json
import math
import re
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, ValidationError

from localspec.server.errors import ApiError
from localspec.server.settings import MAX_BODY_BYTES, MAX_NESTING

Model = TypeVar("Model", bound=BaseModel)

_UNION_MEMBER = re.compile(r"^(str|int|float|bool)$|^_|\[")  # pydantic puts types in a field's path
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class Fields(BaseModel):
    """Unknown fields are harmless, and null is the same as absent."""

    model_config = ConfigDict(extra="allow")


class JsonAnswer(JSONResponse):
    def render(self, content: object) -> bytes:
        """ASCII, because a call's arguments may spell half a surrogate pair, which UTF-8 cannot hold."""
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


async def read_body(request: Request, model: type[Model]) -> Model:
    """Whatever the Content-Type, so that `curl -d` works. The Origin check is what keeps web pages out."""
    too_large = ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB. Shorten it.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    try:
        return model.model_validate(parse_json(data))
    except ValidationError as invalid:
        raise _explain(invalid) from None


def parse_json(data: bytes | bytearray) -> dict[str, Any]:
    too_deep = ApiError(400, f"The request is nested more than {MAX_NESTING} levels deep. Flatten it.")
    try:
        text = data.decode("utf-8-sig")
        body = json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The request is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The request must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise too_deep
    if _SURROGATE_ESCAPE.search(text):  # JavaScript leaves half a pair where it cuts a string short
        whole = json.dumps(body, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return dict(json.loads(whole))
    return body


def finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a finite number")
    return value


def _explain(invalid: ValidationError) -> ApiError:
    # Of a union's failures, the one that got furthest says most.
    error = max(invalid.errors(include_input=False), key=lambda each: len(each["loc"]))
    param = ".".join(step for step in map(str, error["loc"]) if not _UNION_MEMBER.search(step))
    if "max_tokens" in param:  # see ApiError
        return ApiError(400, f"The output cap is not valid: {error['msg']}.")
    return ApiError(400, f"{param} is not valid: {error['msg']}.", param)
