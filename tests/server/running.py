"""Real server processes on free loopback ports."""

import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

TESTS = Path(__file__).parents[1]
CHAT = "/v1/chat/completions"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def user(text):
    return [{"role": "user", "content": text}]


def post_of(path, **body):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def events_of(response):
    assert response.status_code == 200, response.read()
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.port = int(self.wait_for_log(r"Loading the model for http://(?:127\.0\.0\.1|0\.0\.0\.0):(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def openai(self, key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, http_client=self.http)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, text, **body):
        return self.post(CHAT, messages=user(text), **body)

    def send(self, path, **body):
        """A connection with a request on it, for the test to hang up."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(post_of(path, **body))
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for_queue(self, running, waiting):
        names = ("localspec_requests_running", "localspec_requests_waiting")
        wait_until(lambda: tuple(map(self.metric, names)) == (running, waiting))

    def worker_pid(self):
        return self.http.get("/props").json()["worker_pid"]


def read_until(connection, text):
    data, searched = bytearray(), 0
    while data.find(text.encode(), searched) < 0:
        more = connection.recv(65536)
        assert more, data
        searched = max(len(data) - len(text.encode()), 0)
        data += more
    return data.decode()


@contextmanager
def running_server(
    *arguments, scripted=False, environment=(), wait=True, threads=1, descriptors=None, first_on_path=None
):
    program = ["server.scripted", "serve", "--draft-len=4"] if scripted else ["localspec", "serve"]
    command = [
        sys.executable,
        "-m",
        *program,
        "--port=0",
        *[f"--threads={threads}"] * bool(threads),
        *map(str, arguments),
    ]
    paths = filter(None, [first_on_path, TESTS, TESTS.parent])  # this tree's localspec, from any working folder
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | dict(environment)
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, env=variables, stderr=log) as process:
        try:
            if descriptors:  # long before the server has imported what reads it
                resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (descriptors, descriptors))
            server = Server(process, Path(log.name))
            with server.http:
                if wait:
                    server.wait_for_log("Ready")
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.terminate()
