"""Asks a running server what it serves."""

import httpx2

from localspec.errors import LocalspecError, malformed_as

_LOAD_SECONDS = 900  # the answer waits for the first load


def served_model(url: str, key: str | None) -> tuple[str, int, bool]:
    """Its name, its context, and whether it sees images."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        # A proxy from the environment would not reach this machine's loopback, and would see the key.
        answer = httpx2.get(
            f"{url}/props", headers=headers, timeout=httpx2.Timeout(_LOAD_SECONDS, connect=10), trust_env=False
        )
    except (httpx2.HTTPError, httpx2.InvalidURL):
        raise LocalspecError(
            f"No server answers at {url}. Start one with `localspec serve`, or name another with --url or "
            "LOCALSPEC_URL.\n"
            "To configure a harness without asking the server, give both --model and -c."
        ) from None
    if answer.status_code == 401:
        raise LocalspecError(f"The server at {url} needs its API key. Give it with --api-key-file or --api-key.")
    with malformed_as(f"What answers at {url} is not a localspec server. Check --url or LOCALSPEC_URL."):
        properties = answer.json()
        if answer.is_error:
            raise LocalspecError(f"The server at {url} answers: {properties['error']['message']}")
        name, context = str(properties["model_alias"]), int(properties["default_generation_settings"]["n_ctx"])
        return name, context, bool(properties["modalities"]["vision"])
