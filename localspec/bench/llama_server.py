"""One llama-server process on a loopback port."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from localspec.errors import LocalspecError

_HOST = "127.0.0.1"
_START_SECONDS = 900  # a large model on a slow disk


class ServerStartError(LocalspecError):
    """llama-server ended before it was ready, as it does on an option that its build lacks."""


def clean_environment() -> dict[str, str]:
    """llama.cpp also takes options from its environment, and those would change a setting unseen."""
    return {key: value for key, value in os.environ.items() if not key.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


def cause_in(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return errors[0] if errors else lines[-1] if lines else "it printed nothing"


class LlamaServer:
    def __init__(self, port: int, log: IO[bytes]) -> None:
        self.port = port
        self._log = log

    def log(self) -> str:
        # pread leaves alone the file position, which the server shares.
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def is_ready(self) -> bool:
        with suppress(OSError, http.client.HTTPException):
            return self._exchange("GET", "/health", None, timeout=5)[0] == http.client.OK
        return False

    def ask(self, path: str, body: Mapping[str, object] | None = None) -> dict[str, Any]:
        try:
            status, answer = self._exchange("POST" if body else "GET", path, json.dumps(body) if body else None, None)
        except (OSError, http.client.HTTPException):
            raise LocalspecError(f"llama-server stopped answering: {cause_in(self.log())}") from None
        if status != http.client.OK:
            raise LocalspecError(f"llama-server refused {path} with status {status}: {answer[:300]}")
        return dict(json.loads(answer))

    def _exchange(self, method: str, path: str, body: str | None, timeout: float | None) -> tuple[int, str]:
        # http.client, unlike urllib, never sends a loopback request to the user's proxy.
        with closing(http.client.HTTPConnection(_HOST, self.port, timeout=timeout)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def running_server(program: Path, arguments: Sequence[str]) -> Iterator[LlamaServer]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(program), "--host", _HOST, "--port", str(port), *arguments]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=clean_environment()) as process,
    ):
        try:
            server = LlamaServer(port, log)
            deadline = time.monotonic() + _START_SECONDS
            while not server.is_ready():
                if process.poll() is not None:
                    raise ServerStartError(f"llama-server did not start: {cause_in(server.log())}")
                if time.monotonic() > deadline:
                    raise LocalspecError(f"llama-server was not ready after {_START_SECONDS} s.")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()  # it holds nothing worth saving
