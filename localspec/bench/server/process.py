"""The benchmark's own `localspec serve` process, and a low-overhead client for it."""

import http.client
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.bench.command import COMMAND
from localspec.bench.prompts import filler
from localspec.cache.disk.folder import PLACE_SETTING, default_path
from localspec.errors import LocalspecError
from localspec.server.settings import DEFAULT_HOST


@dataclass(frozen=True)
class ServerProcess:
    pid: int
    port: int

    def connect(self, timeout: float | None = None) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(DEFAULT_HOST, self.port, timeout=timeout)

    def ask(self, path: str, body: object = None) -> bytes:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request("GET" if data is None else "POST", path, data)
            response = connection.getresponse()
            answer = response.read()
        if response.status != http.client.OK:
            raise LocalspecError(f"The server refused {path}: {json.loads(answer)['error']['message']}")
        return answer

    def properties(self) -> dict[str, Any]:
        return dict(json.loads(self.ask("/props")))

    def prompt_ids(self, body: Mapping[str, Any]) -> list[int]:
        """Of a chat request."""
        return self._tokenize(json.loads(self.ask("/apply-template", dict(body)))["prompt"])

    def filler_ids(self, generator: random.Random, tokens: int) -> list[int]:
        return self._tokenize(filler(generator, tokens))[:tokens]

    def metric(self, name: str) -> float:
        line = re.search(rf"(?m)^{name} (\S+)$", self.ask("/metrics").decode())
        assert line
        return float(line[1])

    def _tokenize(self, text: str) -> list[int]:
        return list(json.loads(self.ask("/tokenize", {"content": text}))["tokens"])


def chunks_of(stream: bytes) -> list[dict[str, Any]]:
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in stream.splitlines() if line.startswith(b"data: {")]
    if "error" in chunks[-1]:
        raise LocalspecError(f"The server failed: {chunks[-1]['error']['message']}")
    return chunks


@contextmanager
def own_cache_folder() -> Iterator[Path]:
    """On the disk of the user's prefix cache, which a benchmark must neither draw on nor fill."""
    default_path().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=default_path().parent) as folder:
        yield Path(folder)


@contextmanager
def running_server(arguments: Sequence[str], cache_folder: Path | None = None) -> Iterator[ServerProcess]:
    command = [*COMMAND, "serve", "--port=0", *arguments]
    with (
        nullcontext(cache_folder) if cache_folder else own_cache_folder() as folder,
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=log, env=os.environ | {PLACE_SETTING: str(folder)}
        ) as process,
    ):
        try:
            while not (ready := re.search(r"\nReady\. Listening on \S+:(\d+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    cause = Path(log.name).read_text().rpartition("localspec: ")[2] or text
                    raise LocalspecError(cause.strip())
                time.sleep(0.05)
            yield ServerProcess(process.pid, int(ready[1]))
        finally:
            process.terminate()
