"""Real harnesses, configured by `localspec connect --write`, each through a tool loop: `make test-harnesses`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from server.running import running_server
from server.scripted import say, xml_call

pytestmark = pytest.mark.harness

KEY = "dummy-key"
OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE")
SHELL_COMMAND = "echo made-by-a-tool > proof.txt"


@dataclass(frozen=True)
class Harness:
    arguments: list
    call: str
    variables: dict = field(default_factory=dict)
    quiet_file: tuple = ()  # its name and text: the user's own settings, which turn off all other traffic


HARNESSES = {
    "pi": Harness(
        ["--provider", "localspec", "--model", "stand-in", "-p"],
        xml_call("bash", command=SHELL_COMMAND, timeout=60),
        {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"},
    ),
    "dsh": Harness(
        ["--profile", "headless"],
        xml_call("write", file_path="proof.txt", content="made-by-a-tool\n"),
        {"DSH_TELEMETRY_DISABLED": "1"},
    ),
    "hermes": Harness(
        ["chat", "-Q", "-q"],
        xml_call("write_file", path="proof.txt", content="made-by-a-tool\n"),
        quiet_file=(
            ".hermes/config.yaml",
            "model_catalog: {enabled: false}\nsecurity: {allow_lazy_installs: false, tirith_enabled: false}\n",
        ),
    ),
    "opencode": Harness(
        ["run"],
        xml_call("bash", command=SHELL_COMMAND, description="Writes a file"),
        {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF},
    ),
    "codex": Harness(
        ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
        xml_call("exec_command", cmd=SHELL_COMMAND),
        quiet_file=(".codex/config.toml", "check_for_update_on_startup = false\n\n[analytics]\nenabled = false\n"),
    ),
}


@pytest.fixture(scope="module")
def commands():
    return Path(os.environ["LOCALSPEC_HARNESSES"]) / "bin"


@pytest.mark.parametrize("name", HARNESSES)
def test_a_harness_finishes_a_tool_loop_with_its_second_request_cached(commands, stand_in, tmp_path, name):
    harness, home, project = HARNESSES[name], tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    for path, text in filter(None, [harness.quiet_file]):
        (home / path).parent.mkdir()
        (home / path).write_text(text)
    variables = {"HOME": str(home), "PATH": f"{commands}:/usr/bin:/bin", "LANG": "C.UTF-8", "LOCALSPEC_API_KEY": KEY}
    variables["DSH_HOME"] = str(home / "dsh")

    def run(*command):
        options = {"cwd": project, "env": variables | harness.variables, "stdin": subprocess.DEVNULL, "timeout": 300}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, json.dumps([result.stdout, result.stderr, server.log])
        return result.stdout

    task = say(f"I will write it.\n</think>\n\n{harness.call}", then="It worked.\n</think>\n\nThe proof is written.")
    with running_server(stand_in, "-c", 65536, f"--api-key={KEY}", scripted=True) as server:
        run(sys.executable, "-m", "localspec", "connect", name, "--write", f"--url={server.url}", f"--api-key={KEY}")
        output = run(commands / name, *harness.arguments, task)
        log = server.log
    assert "The proof is written." in output
    assert (project / "proof.txt").read_text() == "made-by-a-tool\n"
    # A harness may also ask for a title. The two longest prompts are the loop's.
    requests = [tuple(map(int, each)) for each in re.findall(r"(\d+) prompt tokens \((\d+) cached\)", log)]
    (first, _), (second, cached) = sorted(requests)[-2:]
    print(f"{name}: {first} tokens, then {second} with {cached} cached")
    assert first - 1 <= cached < second
