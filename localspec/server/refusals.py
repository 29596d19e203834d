"""The log's line for a request that was refused or that failed. Each word of it is the server's own."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from time import monotonic

from fastapi.responses import Response
from starlette.types import Scope

from localspec.server.body import Fields, JsonAnswer
from localspec.server.errors import ApiError

ROUTE = "localspec.route"  # in a scope: the method and the route, as the log may show them

_WINDOW_SECONDS = 60.0
_FREE_REPEATS = 5


class Repeats(logging.Filter):
    """Within a minute, passes the first few of the same line, and then its 10th, its 100th and so on."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()
        self._since = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if (now := monotonic()) - self._since >= _WINDOW_SECONDS:
            self._counts, self._since = Counter(), now
        self._counts[line := record.getMessage()] += 1
        if (count := self._counts[line]) < _FREE_REPEATS:
            return True
        record.msg, record.args = "%s (%d times within a minute)", (line, count)
        return count == _FREE_REPEATS or str(count).rstrip("0") == "1"


log = logging.getLogger(__name__)
log.addFilter(Repeats())


def refuse(scope: Scope, error: ApiError, headers: dict[str, str] | None = None) -> Response:
    log_refusal(scope, error)
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    return JsonAnswer(error.body(), error.status, retry | (headers or {}))


def log_refusal(scope: Scope | None, error: ApiError) -> None:
    route = (scope or {}).get(ROUTE, "a request")
    labels = ", ".join(filter(None, [str(error.status), error.code, _field_path(error.param or "")]))
    log.info("%s %s (%s): %s", "Refused" if error.status < 500 else "Failed", route, labels, error.gist)


def _field_path(param: str) -> str:
    """The steps that name a field of some request. An index, a key, and whatever else the client chose become *."""
    known = set(_field_names(Fields))
    steps = re.split("[ ,]", param, maxsplit=1)[0].split(".")[:8]
    return ".".join(step if step in known else "*" for step in steps if step)


def _field_names(model: type[Fields]) -> Iterator[str]:
    yield from (field.alias or name for name, field in model.model_fields.items())
    yield from getattr(model, "UNSUPPORTED", ())
    for subclass in model.__subclasses__():
        yield from _field_names(subclass)
