"""Streamed text completions, timed by the client's clock. localspec and llama-server get the very same requests."""

import http.client
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from localspec.errors import LocalspecError, malformed_as
from localspec.server.settings import DEFAULT_HOST

Body = Mapping[str, object]


@dataclass(frozen=True)
class Timed:
    text: str
    tokens: int
    sent: float  # this and the next two are moments of time.perf_counter()
    first_token: float
    ended: float

    @property
    def first_token_seconds(self) -> float:
        return self.first_token - self.sent


def stream(port: int, body: Body) -> Iterator[dict[str, Any]]:
    """Each chunk as it arrives. The request takes nothing from the prefix cache, nor from earlier replies."""
    data = json.dumps({**body, "stream": True, "cache_prompt": False})
    try:
        with closing(http.client.HTTPConnection(DEFAULT_HOST, port)) as connection:
            connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != http.client.OK:
                raise LocalspecError(f"A server refused a completion: {response.read().decode(errors='replace')[:300]}")
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise LocalspecError(f"A server failed: {chunk['error']['message']}")
                    yield chunk
    except (OSError, http.client.HTTPException) as error:
        raise LocalspecError(f"A server stopped answering: {error}") from None


@malformed_as("A server streamed in another form than llama-server does, so it cannot be timed.")
def complete(port: int, body: Body) -> Timed:
    sent = time.perf_counter()
    pieces, first_token, timings = [], None, None
    for chunk in stream(port, body):
        for choice in chunk["choices"]:
            pieces.append(choice["text"])
            if first_token is None and (choice["text"] or choice.get("finish_reason")):
                first_token = time.perf_counter()
        timings = chunk.get("timings", timings)
    if first_token is None or timings is None:
        raise LocalspecError("A server ended a stream before its reply was whole.")
    if timings["cache_n"]:
        raise LocalspecError("A server took a prompt from its cache though told not to, so its times would flatter it.")
    return Timed("".join(pieces), timings["predicted_n"], sent, first_token, time.perf_counter())


def complete_together(port: int, bodies: Sequence[Body]) -> list[Timed]:
    """A client for each."""
    with ThreadPoolExecutor(len(bodies)) as clients:
        return list(clients.map(lambda body: complete(port, body), bodies))
