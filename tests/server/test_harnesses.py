"""Real harnesses, configured by `localspec connect --write`: `make test-harnesses`."""

import base64
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from server.running import running_server
from server.scripted import say, xml_call
from support.vision_models import SMALL, make_seeing_model, picture

pytestmark = pytest.mark.harness

KEY = "dummy-key"
OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE")
SHELL_COMMAND = "echo made-by-a-tool > proof.txt"
MEDIA = {
    "black.png": base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADElEQVR4nGNgoA4AAABIAAEuuDx+AAAAAElFTkSuQmCC"
    ),
    "empty.pdf": b"%PDF-1.1\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n",
}


@dataclass(frozen=True)
class Harness:
    arguments: list
    call: str
    viewer: tuple  # the tool that reads an image, and its parameter
    variables: dict = field(default_factory=dict)
    quiet_file: tuple = ()  # its name and text: the user's own settings, which turn off all other traffic


HARNESSES = {
    "pi": Harness(
        ["--provider", "localspec", "--model", "{model}", "-p"],
        xml_call("bash", command=SHELL_COMMAND, timeout=60),
        ("read", "path"),
        {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"},
    ),
    "dsh": Harness(
        ["--profile", "headless"],
        xml_call("write", file_path="proof.txt", content="made-by-a-tool\n"),
        ("read_image", "file_path"),
        {"DSH_TELEMETRY_DISABLED": "1"},
    ),
    "hermes": Harness(
        ["chat", "-Q", "-q"],
        xml_call("write_file", path="proof.txt", content="made-by-a-tool\n"),
        ("vision_analyze", "image_url"),
        quiet_file=(
            ".hermes/config.yaml",
            "model_catalog: {enabled: false}\nsecurity: {allow_lazy_installs: false, tirith_enabled: false}\n",
        ),
    ),
    "opencode": Harness(
        ["run"],
        xml_call("bash", command=SHELL_COMMAND, description="Writes a file"),
        ("read", "filePath"),
        {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF},
    ),
    "codex": Harness(
        ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
        xml_call("exec_command", cmd=SHELL_COMMAND),
        ("view_image", "path"),
        quiet_file=(".codex/config.toml", "check_for_update_on_startup = false\n\n[analytics]\nenabled = false\n"),
    ),
    "claude": Harness(
        ["--allowedTools=Bash", "-p"],
        xml_call("Bash", command=SHELL_COMMAND, description="Writes a file", timeout=60000),
        ("Read", "file_path"),
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"},
    ),
}


class User:
    """Of one harness, with an empty home folder and no variables but those given here."""

    def __init__(self, name, folder, server, model="synthetic"):
        self._harness, self._server, home = HARNESSES[name], server, folder / "home"
        commands = Path(os.environ["LOCALSPEC_HARNESSES"]) / "bin"
        self._command = [commands / name, *(word.format(model=model) for word in self._harness.arguments)]
        self.project = folder / "project"
        home.mkdir()
        self.project.mkdir()
        for path, text in filter(None, [self._harness.quiet_file]):
            (home / path).parent.mkdir()
            (home / path).write_text(text)
        self._variables = {"HOME": str(home), "PATH": f"{commands}:/usr/bin:/bin", "LANG": "C.UTF-8"}
        self._variables |= {"LOCALSPEC_API_KEY": KEY, "DSH_HOME": str(home / "dsh")}
        connect = [sys.executable, "-m", "localspec", "connect", name, "--write"]
        self._run([*connect, f"--url={server.url}", f"--api-key={KEY}"], {"PYTHONPATH": os.pathsep.join(sys.path)})

    def ask(self, task, *options, status=0):
        return self._run([*self._command, task, *options], self._harness.variables, status)

    def _run(self, command, variables, status=0):
        options = {"cwd": self.project, "env": self._variables | variables, "stdin": subprocess.DEVNULL, "timeout": 600}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == status, json.dumps([result.stdout, result.stderr, self._server.log])
        return result.stdout


class Recorder(ThreadingHTTPServer):
    """Stands in front of a server, and keeps the bodies that are posted to it."""

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            self.server.bodies += [json.loads(body)] if body else []
            key = {"authorization": self.headers.get("authorization", "")}
            answer = self.server.behind.http.request(self.command, self.path, content=body, headers=key)
            self.send_response(answer.status_code)
            self.send_header("content-type", answer.headers["content-type"])
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = relay

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), self.Relay)
        self.behind, self.bodies, self.url = behind, [], f"http://127.0.0.1:{self.server_port}"

    @property
    def log(self):
        return self.behind.log


def replies_in(log):
    """The prompt's tokens, those cached, those generated, and the drafts kept."""
    pattern = r"(\d+) prompt tokens \((\d+) cached\), (\d+) generated at \S+ tok/s, (\d+) of"
    return [tuple(map(int, each)) for each in re.findall(pattern, log)]


def scripted_task(call):
    return say(f"I will do it.\n</think>\n\n{call}", then="It worked.\n</think>\n\nThe task is done.")


@pytest.fixture
def server(synthetic_model):
    with running_server(synthetic_model, "-c", 65536, f"--api-key={KEY}", scripted=True) as running:
        yield running


@contextmanager
def recording(server):
    with Recorder(server) as recorder:
        threading.Thread(target=recorder.serve_forever).start()
        try:
            yield recorder
        finally:
            recorder.shutdown()


@pytest.fixture
def recorder(server):
    with recording(server) as recorder:
        yield recorder


@pytest.mark.parametrize("name", HARNESSES)
def test_a_harness_finishes_a_tool_loop_with_its_second_request_cached(server, tmp_path, name):
    user = User(name, tmp_path, server)
    assert "The task is done." in user.ask(scripted_task(HARNESSES[name].call))
    assert (user.project / "proof.txt").read_text() == "made-by-a-tool\n"
    # A harness may also ask for a title. The two longest prompts are the loop's.
    (first, *_), (second, cached, *_) = sorted(replies_in(server.log))[-2:]
    print(f"{name}: {first} tokens, then {second} with {cached} cached")
    assert first - 1 <= cached < second


@pytest.mark.parametrize(("level", "effort", "first"), [("off", "none", "text"), ("low", "low", "thinking")])
def test_pis_thinking_level_reaches_the_model(recorder, tmp_path, level, effort, first):
    script = say("Words." if level == "off" else "Words.\n</think>\n\nMore.")
    output = User("pi", tmp_path, recorder).ask(script, "--thinking", level, "--mode", "json")
    assert [body.get("reasoning_effort") for body in recorder.bodies] == [effort]
    *_, reply = (event["message"] for event in map(json.loads, output.splitlines()) if event["type"] == "message_end")
    assert reply["content"][0].get(first) == "Words."


@pytest.mark.parametrize("name", MEDIA)
def test_claude_code_goes_on_after_reading_a_file_that_is_not_text(server, tmp_path, name):
    user = User("claude", tmp_path, server)
    (user.project / name).write_bytes(MEDIA[name])
    assert "The task is done." in user.ask(scripted_task(xml_call("Read", file_path=user.project / name)))
    assert re.search("Left out content|only as a note", server.log) and "Refused" not in server.log


@pytest.fixture(scope="module")
def long_sighted(tmp_path_factory):
    """The options of a server that sees images. A token of its model is about a byte, so it needs a long context."""
    sizes = SMALL | {"max_position_embeddings": 262144, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = make_seeing_model(tmp_path_factory.mktemp("long-sighted"), "qwen35", "Q8_0", **sizes)
    template = Path(__file__).with_name("thinking_xml.jinja")
    return model.path, "--mmproj", model.mmproj, "--chat-template-file", template, "--alias=synthetic", "--cache-disk=0"


@pytest.mark.parametrize("name", HARNESSES)
def test_a_png_that_a_harness_reads_reaches_the_model_as_an_image(long_sighted, tmp_path, name):
    with (
        running_server(*long_sighted, "-c", 200_000, f"--api-key={KEY}", scripted=True) as server,
        recording(server) as recorder,
    ):
        user = User(name, tmp_path, recorder)
        (path := user.project / "shot.png").write_bytes(picture())
        tool, parameter = HARNESSES[name].viewer
        more = {"question": "What is it?"} if name == "hermes" else {}
        assert "The task is done." in user.ask(scripted_task(xml_call(tool, **{parameter: path}, **more)))
        route = {"codex": "/v1/responses/input_tokens", "claude": "/v1/messages/count_tokens"}
        route = route.get(name, "/v1/chat/completions/input_tokens")
        last = max(map(json.dumps, recorder.bodies), key=len)
        larger = re.sub(r'iVBOR[^"]+', base64.b64encode(picture(640)).decode(), last)
        headers = {"x-api-key": KEY}
        one, other = (server.http.post(route, content=each, headers=headers).json() for each in (last, larger))
        assert other["input_tokens"] - one["input_tokens"] == 80
        assert one["input_tokens"] in [prompt for prompt, *_ in replies_in(server.log)]
        assert not re.search("Left out content|Refused POST|as a note", server.log)


@pytest.mark.parametrize("name", ["pi", "dsh", "opencode", "codex"])
def test_a_harness_sends_no_image_to_a_model_that_sees_none(recorder, tmp_path, name):
    user = User(name, tmp_path, recorder)
    (path := user.project / "shot.png").write_bytes(picture())
    tool, parameter = HARNESSES[name].viewer
    assert "The task is done." in user.ask(scripted_task(xml_call(tool, **{parameter: path})))
    assert "iVBOR" not in json.dumps(recorder.bodies)


def test_an_image_that_claude_codes_user_attaches_is_new(recorder, tmp_path):
    """It puts a system message after the user's. On the error it goes on without the image."""
    user = User("claude", tmp_path, recorder)
    (user.project / "shot.png").write_bytes(picture())
    user.ask(say("Hm.</think>Done.") + " @shot.png")
    assert ["iVBOR" in json.dumps(body) for body in recorder.bodies] == [True, False]
    assert "Refused POST /v1/messages (400, unsupported_content" in recorder.log


def test_claude_codes_web_search_is_refused_rather_than_made_up(server, tmp_path):
    task = scripted_task(xml_call("WebSearch", query="the news"))
    assert "The task is done." in User("claude", tmp_path, server).ask(task, "--allowedTools=WebSearch")
    assert "Refused POST /v1/messages" in server.log and len(replies_in(server.log)) == 2, server.log


def test_claude_code_loads_a_deferred_tool(server, tmp_path):
    task = scripted_task(xml_call("ToolSearch", query="select:NotebookEdit", max_results=1))
    settings = json.dumps({"env": {"ENABLE_TOOL_SEARCH": "true"}})
    assert "The task is done." in User("claude", tmp_path, server).ask(task, "--settings", settings)
    (first, _, generated, _), (second, *_) = replies_in(server.log)
    assert "Refused" not in server.log and second > first + generated + 200  # the tool's schema


def test_pi_gets_its_first_reply_from_a_real_model(tmp_path):
    with running_server("smollm2-135m", threads=None) as server:
        output = User("pi", tmp_path, server, "smollm2-135m").ask("What is the capital of France?")
        [(prompt, cached, generated, _), *_] = replies_in(server.log)
    print(f"pi: {prompt} tokens, then {generated} generated: {output[:200]!r}")
    assert prompt > 1000 and not cached and generated and output.strip()


def test_claude_code_gets_its_first_reply_from_the_trained_hybrid_with_mtp(trained, tmp_path):
    with running_server(trained.target_with_mtp, threads=None) as server:
        # A token of this model is a byte, so all the tools would not fit in its context. It never ends a reply, so
        # Claude Code asks it to go on until the context is full, and then fails.
        options = ["--tools=Bash,Edit,Read,Write", "--output-format=stream-json", "--verbose"]
        output = User("claude", tmp_path, server).ask("Hello", *options, status=1)
        (prompt, cached, generated, drafts_kept), *_ = replies_in(server.log)
        assert server.metric("localspec_requests_total", outcome="failed") == 0
        assert server.metric("localspec_draft_tokens_total", drafter="mtp") > 0
    first = next(event["message"] for event in map(json.loads, output.splitlines()) if event["type"] == "assistant")
    print(f"claude: {prompt} tokens, then {generated} generated with {drafts_kept} drafts kept")
    assert (first["model"], first["usage"]["input_tokens"], cached) == ("target_with_mtp", prompt, 0)
    assert prompt > 13_000 and len(first["content"][0]["text"]) > generated / 2 > 0
