"""Runs the trained files under llama-server, on a loopback port."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 120
# Full-precision caches and plain attention, so that a difference from the modules is not a matter of rounding.
_OPTIONS = "-t 1 -c 1024 -np 1 -ngl 0 -fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --cache-ram 0 --no-warmup"
_GREEDY = {"temperature": 0, "cache_prompt": False, "return_tokens": True}


def _request(port: int, path: str, body: dict | None = None) -> tuple[int, dict]:
    with closing(http.client.HTTPConnection(_HOST, port, timeout=_TIMEOUT_SECONDS)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def _is_ready(port: int) -> bool:
    with suppress(OSError, http.client.HTTPException):
        return _request(port, "/health")[0] == http.client.OK
    return False


@contextmanager
def greedy_completions(llama_cpp: Path, model: Path, *options: str | Path) -> Iterator[Callable[..., dict]]:
    """Yields a function from the fields of a /completion request to its answer."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [llama_cpp / "llama-server", "--host", _HOST, "--port", str(port), "-m", model, *_OPTIONS.split()]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}

    def complete(**fields) -> dict:
        status, answer = _request(port, "/completion", _GREEDY | fields)
        if status != http.client.OK:
            raise RuntimeError(f"llama-server answered {status}: {answer}")
        return answer

    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, *options], stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{Path(log.name).read_text(errors='replace')}")
                time.sleep(0.02)
            yield complete
        finally:
            server.kill()


def llama_cpp_acceptance(
    llama_cpp: Path,
    target: Path,
    spec_type: str,
    draft_path: Path | None,
    length: int,
    prompts: list[list[int]],
    n_predict: int,
) -> tuple[int, int, list[list[int]]]:
    """(accepted, drafted, each prompt's reply) at temperature 0, with `length` drafts a round."""
    options = ["--spec-type", spec_type, "--spec-draft-n-max", str(length), "--spec-draft-p-min", "0"]
    if draft_path is not None:
        options += ["--spec-draft-model", draft_path]
    with greedy_completions(llama_cpp, target, *options) as complete:
        answers = [complete(prompt=prompt, n_predict=n_predict) for prompt in prompts]
    return (
        sum(answer["timings"]["draft_n_accepted"] for answer in answers),
        sum(answer["timings"]["draft_n"] for answer in answers),
        [answer["tokens"] for answer in answers],
    )
