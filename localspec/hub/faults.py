"""Error messages and the retry policy for requests to the hub.

The policy is huggingface-hub's. Its own loop is of no use here: it covers neither a listing nor a response's body,
and does not report its waits.
"""

import os
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from time import sleep

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from localspec.hub.proxies import host_of, proxy_for
from localspec.hub.sources import Repo

RETRY_DELAYS = (1, 2, 4, 8, 8)  # seconds
_FIRST_CONTACT_RETRIES = 2  # a machine without a network should soon go on, as it does without a drafter
_LONGEST_WAIT = 600  # the hub counts requests over five minutes
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_LATER = "Try again later; the download will resume."
_INTERFERENCE = "Sign in to the network if it asks for that, or check HF_ENDPOINT and any proxy."


@dataclass
class HubError(Exception):
    cause: str  # follows "Cannot download REPO: "
    cure: str = _INTERFERENCE
    retryable: bool = True
    asked_wait: int = 0  # seconds
    unreachable: bool = False
    refused: bool = False  # by the hub itself, and not by something in between


class Retries:
    def __init__(
        self, repo: Repo, waiting: Callable[[str], None], *, first_contact: bool = False, allowed: bool = True
    ) -> None:
        """`waiting` takes a status, such as "retry 1 of 5 in 2 s"."""
        self._repo, self._waiting, self._first_contact, self._allowed = repo, waiting, first_contact, allowed
        self.failures = 0  # in a row

    def wait_after(self, error: HubError | httpx2.HTTPError) -> None:
        """Raises a HubError when no retry is left."""
        fault = error if isinstance(error, HubError) else diagnose(error, self._repo)
        allowed = _FIRST_CONTACT_RETRIES if self._first_contact and fault.unreachable else len(RETRY_DELAYS)
        if not (fault.retryable and self._allowed) or self.failures >= allowed:
            raise fault from None
        seconds = max(RETRY_DELAYS[self.failures], fault.asked_wait)
        self.failures += 1
        self._waiting(f"retry {self.failures} of {allowed} in {seconds} s: {fault.cause}")
        sleep(seconds)


def diagnose(error: httpx2.HTTPError, repo: Repo) -> HubError:
    if isinstance(error, httpx2.HTTPStatusError):
        return _diagnose_status(error.response, repo)
    if isinstance(error, httpx2.TooManyRedirects):
        return HubError("the request was redirected in a loop")
    if isinstance(error, httpx2.DecodingError):
        return HubError("the answer's compression is damaged")
    if isinstance(error, httpx2.UnsupportedProtocol | httpx2.LocalProtocolError):
        return HubError("the request was redirected to an invalid address")
    return _diagnose_connection(error)


def is_web_page(response: httpx2.Response) -> bool:
    return "html" in response.headers.get("Content-Type", "").lower()


def is_hubs_refusal(response: httpx2.Response) -> bool:
    return "X-Error-Code" in response.headers or "X-Error-Message" in response.headers


def _diagnose_status(response: httpx2.Response, repo: Repo) -> HubError:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    answered = f"{host_of(response.url)} answered HTTP {status}"
    if said := " ".join(response.headers.get("X-Error-Message", "").split())[:200].rstrip("."):
        answered += f" ({said})"

    refusal = partial(HubError, retryable=False, refused=True)
    if status == 407:
        return HubError(
            "a proxy wants a valid user name and password (HTTP 407)",
            "Give them in its variable, as in http://USER:PASSWORD@HOST:PORT.",
            retryable=False,
        )
    if status == 511:
        return HubError("the network wants you to sign in (HTTP 511)", "Do so in a browser, and try again.")
    if code == "EgressLimitReached":
        return HubError("your account has used up its downloads at the hub", _LATER, retryable=False)
    if status in (408, 429) or status >= 500:
        if (seconds := _asked_wait(response)) > _LONGEST_WAIT:
            return HubError(f"{answered}, and asks for a pause of {seconds // 60:,} minutes", _LATER, retryable=False)
        return HubError(answered, _LATER, asked_wait=seconds)
    if code == "GatedRepo":
        return refusal("it is gated", "Accept its terms on its page at the hub, then run `hf auth login`.")
    if code == "RevisionNotFound":
        return refusal(f"it has no revision {repo.revision or 'main'}", "Correct the revision in your models.toml.")
    if code == "EntryNotFound":
        return refusal("the hub lists a file of it that it does not serve", _LATER)
    if is_web_page(response) and not is_hubs_refusal(response):
        return HubError(f"{answered} with a web page", retryable=False)
    if status == 401 and code != "RepoNotFound" and "Authorization" in response.request.headers:
        return refusal(f"{answered} to your token", "Correct or unset HF_TOKEN, or run `hf auth login`.")
    if status in (401, 404):
        return refusal(
            f"{repo.id} was not found on the hub (HTTP {status})",
            "Check the name; if it is private, run `hf auth login`.",
        )
    return refusal(answered, "Check that you have access to it, and check HF_ENDPOINT and any proxy.")


def _asked_wait(response: httpx2.Response) -> int:
    """With a second to spare, as these headers round down."""
    with suppress(ValueError, OverflowError):
        limit = parse_ratelimit_headers(response.headers)
        if response.status_code == 429 and limit and limit.remaining == 0:
            return limit.reset_in_seconds + 1
        after = response.headers.get("Retry-After", "")
        return int(mktime_tz(date) - time.time() if (date := parsedate_tz(after)) else float(after)) + 1
    return 0


def _diagnose_connection(error: httpx2.HTTPError) -> HubError:
    url = error.request.url
    proxy = proxy_for(url)
    peer = f"{host_of(url)} through {proxy}" if proxy else host_of(url)
    root: BaseException | None = error
    while root and not isinstance(root, ssl.SSLCertVerificationError):
        root = root.__cause__ or root.__context__
    if isinstance(root, ssl.SSLCertVerificationError):
        judge = next((f" by {name}" for name in ("SSL_CERT_FILE", "SSL_CERT_DIR") if os.environ.get(name)), "")
        return HubError(
            f"the certificate of {peer} is not trusted{judge} ({root.verify_message.rstrip('.')})",
            "Sign in to the network if it asks for that; behind a proxy that inspects HTTPS, "
            "name its certificate in SSL_CERT_FILE.",
            retryable=False,
        )
    cure = f"Check the network{' and the proxy' if proxy else ''} and try again; the download will resume."
    detail = " ".join(re.sub(r"\[Errno -?\d+\]|\(_ssl.c:\d+\)", "", str(error)).split())[:100].rstrip(".")
    if isinstance(error, _NO_CONNECTION):
        return HubError(f"cannot reach {peer} ({detail})", cure, unreachable=True)
    if isinstance(error, httpx2.TimeoutException):
        return HubError(f"the connection to {peer} timed out", cure)
    return HubError(f"the connection to {peer} failed ({detail})", cure)
