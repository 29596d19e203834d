"""Configures huggingface-hub for a download, and turns its failures into one-line errors."""

import contextlib
import logging
from collections.abc import Iterator

import httpx2
from huggingface_hub import constants, errors, get_session, set_client_factory
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from localspec.errors import LocalspecError
from localspec.files.disk import write_error
from localspec.hub.cache import repo_folder
from localspec.hub.faults import HubError
from localspec.hub.proxies import RoutedTransport, parse_url
from localspec.hub.sources import Repo


class RefusedError(LocalspecError):
    """The hub itself refused the request."""


@contextlib.contextmanager
def hub_session(repo: Repo) -> Iterator[None]:
    """Within it, a response with a bad status is an HTTPStatusError."""
    if constants.is_offline_mode():
        raise LocalspecError(f"{repo} is not downloaded, and HF_HUB_OFFLINE is set. Unset it.")
    if not parse_url(constants.ENDPOINT, ("http", "https")):
        raise LocalspecError("HF_ENDPOINT is not a web address. Write it as https://HOST, or unset it.")
    # Telemetry costs a request of its own, whose answer the library keeps for a day and trusts, whoever gave it.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    set_client_factory(lambda: httpx2.Client(transport=RoutedTransport(), follow_redirects=True))
    hooks = get_session().event_hooks["response"]
    hooks.append(_check_response)
    logger = logging.getLogger("huggingface_hub")  # its warnings would tear the progress bar
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        _check_token()
        yield
    except HubError as error:
        kind = RefusedError if error.refused else LocalspecError
        raise kind(f"Cannot download {repo}: {error.cause}. {error.cure}") from None
    except errors.HFValidationError:
        raise LocalspecError(f"{repo.id} is not a valid name for a repository. Check its spelling.") from None
    except OSError as error:
        raise write_error(repo_folder(repo), error) from None
    finally:
        logger.setLevel(level)
        hooks.remove(_check_response)


def _check_response(response: httpx2.Response) -> None:
    """Comes before the library's own check, which reads an error's whole body and relies on its form."""
    if response.request.method == "POST":  # the library renews a login
        return
    if response.has_redirect_location:
        with contextlib.suppress(httpx2.InvalidURL, ValueError):
            if parse_url(str(response.url.join(response.headers["Location"])), ("http", "https")):
                return
        raise HubError("the request was redirected to an invalid address")
    if response.is_redirect:
        raise HubError(f"the answer is a redirect to nowhere (HTTP {response.status_code})")
    response.raise_for_status()


def _check_token() -> None:
    """No message includes the token."""
    try:
        header = build_hf_headers().get("authorization", "")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not text"
        raise LocalspecError(
            f"Cannot read your token in {constants.HF_TOKEN_PATH}: {cause}. Remove it, or run `hf auth login`."
        ) from None
    except (errors.OIDCError, httpx2.HTTPError) as error:
        raise LocalspecError(f"Cannot get a token for the hub: {' '.join(str(error).split())}") from None
    if not (header.isascii() and header.isprintable()):
        raise LocalspecError(
            "Your token for the hub has a character that no token has. Correct HF_TOKEN, or run `hf auth login`."
        )
