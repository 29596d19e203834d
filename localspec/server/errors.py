"""The error responses."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from localspec.engine.events import PromptTooLongError
from localspec.engine.worker.client import WorkerCrashError, WorkerHangError
from localspec.errors import ContextOverflowError, ImageError, LocalspecError, gist_of
from localspec.server.settings import MAX_WAITING

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "unavailable_error",
}


@dataclass(eq=False)
class ApiError(Exception):
    """Harnesses retry a 500, so what will fail again is a 400.

    Hermes takes "max_tokens", "context size", "context window" or "token limit" anywhere in an error for an overflow,
    and compacts its history. So only a real overflow may say them.
    """

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    details: Mapping[str, object] = field(default_factory=dict)
    gist: str = field(default="", kw_only=True)  # for the log, which must hold nothing of the request

    def __post_init__(self) -> None:
        self.gist = self.gist or gist_of(self.message, sys._getframe(2))

    def body(self) -> dict[str, object]:
        """One shape that both OpenAI's and Anthropic's clients read."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code, **self.details}
        return {"type": "error", "error": error}


def unsupported(param: str, cure: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"{param} is not supported. {cure}", param, "unsupported_parameter")


def unreadable(message: str, param: str | None, kind: str, gist: str) -> ApiError:
    """For a part of a message. Claude Code drops the file from its history when an error has the added words.

    `reason` is for a client to show its user, so it has neither those words nor the place in the request.
    """
    hint = {"image": " Could not process image.", "document": " Could not process PDF."}.get(kind, "")
    reason = message.replace(f" at {param}", "")
    return ApiError(400, message + hint, param, "unsupported_content", {"reason": reason}, gist=gist)


def model_in_use() -> ApiError:
    return ApiError(409, "Requests are under way. Wait for them, or end them with force.", code="model_in_use")


def queue_full() -> ApiError:
    return ApiError(429, f"At most {MAX_WAITING} requests may wait. Try again later.", code="queue_full")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again once it is back.", code="shutting_down")


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflowError):
        message, details = f"prompt is too long. {error}", {}
        if isinstance(error, PromptTooLongError):
            # Each harness looks for other words, and this holds them all.
            details = {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
            message = (
                f"prompt is too long: {error.tokens} tokens > {error.context} maximum. This model's maximum context "
                f"length is {error.context} tokens; the request exceeds the available context size."
            )
        return ApiError(400, message, "messages", "context_length_exceeded", details, gist="The prompt is too long.")
    if isinstance(error, ImageError):
        return unreadable(str(error), error.image_name.removeprefix("at ") or None, "image", error.gist)
    if isinstance(error, WorkerHangError):
        return ApiError(500, f"{error} Send the request again.", code="engine_crashed", gist="The engine hung.")
    if isinstance(error, WorkerCrashError):
        message = f"{error} The next request starts it again."
        return ApiError(500, message, code="engine_crashed", gist="The engine is gone.")
    if isinstance(error, LocalspecError):
        return ApiError(400, str(error), gist=error.gist)
    return ApiError(500, str(error) or type(error).__name__, gist=type(error).__name__)
