"""The units under systemd's own tools, and `localspec service` against a mock of systemctl."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
from server.running import CHAT, free_port, user
from support.emulator import using_emulator

from localspec.backends.gpu.runtime.cards import open_driver
from localspec.engine.requests import EngineOptions
from localspec.engine.worker.client import EngineWorker
from localspec.errors import LocalspecError
from localspec.server import listening
from localspec.server.settings import Settings
from localspec.service import manager, unit_files
from localspec.service.card import card_record, require_card
from localspec.service.unit_files import PACKAGED, SERVICE, SOCKET

ANALYZE, ACTIVATE = shutil.which("systemd-analyze"), shutil.which("systemd-socket-activate")
needs_systemd = pytest.mark.skipif(not (ANALYZE and ACTIVATE), reason="systemd's tools are not installed")

HELLO = {"messages": user("Hello"), "max_tokens": 2}
CARD = "hip:0 (AMD Radeon AI PRO R9700, gfx1201)"

SYSTEMCTL = """#!/bin/sh
echo "$*" >> "$FAKE/calls"
if [ -e "$FAKE/no-session" ]; then echo "Failed to connect to bus: No medium found" >&2; exit 1; fi
case "$2 $3" in
  "show localspec.socket") printf 'ActiveState=active\\nListen=127.0.0.1:4321 (Stream)\\n' ;;
  "show localspec.service") printf 'ActiveState=%s\\nStatusErrno=%s\\n' "${SERVICE_STATE:-inactive}" "${ERRNO:-0}" ;;
esac
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Only the mocks are on the path, so the user's real manager is out of reach."""
    (tmp_path / "bin").mkdir()
    for name, script in {"systemctl": SYSTEMCTL, "loginctl": '#!/bin/sh\necho "${LINGER:-no}"\n'}.items():
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    for name, value in {"PATH": tmp_path / "bin", "FAKE": tmp_path, "XDG_CONFIG_HOME": tmp_path / "config"}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


def units_in(home):
    return [home / "config/systemd/user" / name for name in (SERVICE, SOCKET)]


def changes(home):
    calls = [line.removeprefix("--user ") for line in (home / "calls").read_text().splitlines()]
    (home / "calls").unlink()
    return [call for call in calls if not call.startswith(("show", "reset-failed"))]


def verify(units, folder, **variables):
    environment = {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder), **variables}
    result = subprocess.run([ANALYZE, "--user", "verify", *units], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@needs_systemd
def test_systemd_has_nothing_to_say_about_the_packaged_units(tmp_path):
    assert verify([PACKAGED / SERVICE, PACKAGED / SOCKET], tmp_path) == ""


@needs_systemd
def test_systemd_reads_awkward_words_back_as_they_were(tmp_path):
    words = ["a b", "100%h", 'say "hi"', "back\\slash", "é", ";", "x\nExecStartPre=/bin/false"]
    (tmp_path / SERVICE).write_text(unit_files.service_unit([sys.executable, *words], {"HF_HOME": "/a b/%u"}))
    (tmp_path / SOCKET).write_text(unit_files.socket_unit("::1", 4321))
    units = [tmp_path / SERVICE, tmp_path / SOCKET]
    assert verify(units, tmp_path) == ""
    dump = verify(units, tmp_path, SYSTEMD_LOG_LEVEL="debug")
    [command] = {line.partition("Command Line: ")[2] for line in dump.splitlines() if sys.executable in line} - {""}
    assert shlex.split(command.replace("\\n", "\n")) == [sys.executable, *words]
    assert "Environment: HF_HOME=/a b/%u" in dump and "[::1]:4321" in dump


def test_the_hardening_leaves_the_cards_alone():
    settings = {line.partition("=")[0] for line in (PACKAGED / SERVICE).read_text().splitlines() if line[:1] != "#"}
    assert "NoNewPrivileges" in settings
    assert not settings & {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "PrivateUsers"}


@contextmanager
def notifications(folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(str(folder / "notify"))
        receiver.settimeout(120)
        yield receiver


def settings_of(unit, name):
    lines = (line.partition("=") for line in unit.read_text().splitlines())
    return [shlex.split(value) for key, _, value in lines if key == name]


@contextmanager
def activated(home, port):
    """The installed unit's command with the unit's variables alone, and a client of it. It must end well."""
    [command] = settings_of(units_in(home)[0], "ExecStart")
    variables = [f"NOTIFY_SOCKET={home / 'notify'}", f"PYTHONPATH={os.pathsep.join(sys.path)}"]
    variables += [variable for [variable] in settings_of(units_in(home)[0], "Environment")]
    activator = [ACTIVATE, f"--listen=127.0.0.1:{port}", *(f"--setenv={variable}" for variable in variables)]
    activator += [word.removeprefix(":") for word in command]
    with notifications(home) as receiver, subprocess.Popen(activator, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Listening on" in process.stderr.readline()
            assert Path(f"/proc/{process.pid}/comm").read_text().startswith("systemd-socket")
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                yield client, lambda: receiver.recv(4096).decode()
        finally:
            process.terminate()
        assert (receiver.recv(4096), process.wait(60)) == (b"STOPPING=1", 0)


@needs_systemd
def test_the_installed_command_is_activated_by_its_socket_and_says_when_it_is_ready(home, localspec, tiny_llama):
    port = free_port()
    assert localspec("service", "install", tiny_llama, "-c", 256, "-t", 1, "--port", port, "--api-key=sesame")[0] == 0
    assert verify(units_in(home), home) == ""
    with activated(home, port) as (client, notice):
        assert client.post(CHAT, json=HELLO, headers={"x-api-key": "sesame"}).status_code == 200
        assert client.post(CHAT, json=HELLO).status_code == 401
        serving = f"STATUS=Serving on http://127.0.0.1:{port}\nERRNO=0"
        assert [notice(), notice(), notice()] == ["STATUS=Loading the model", serving, "READY=1"]


@needs_systemd
def test_a_service_outlives_failed_loads_so_that_no_limit_on_starts_is_met(home, localspec, tiny_llama):
    port, model = free_port(), Path(shutil.copy(tiny_llama, home / "model.gguf"))
    assert localspec("service", "install", model, "-c", 256, "-t", 1, "--port", port)[0] == 0
    model.rename(home / "away")
    with activated(home, port) as (client, notice):
        failure = client.get("/props")
        assert failure.status_code == 503 and "model.gguf does not exist" in failure.text
        assert notice() == "STATUS=Loading the model"
        assert re.fullmatch(r"STATUS=Cannot load the model. .*model.gguf does not exist.*\nERRNO=5", notice())
        assert notice() == "READY=1"
        for _ in range(4):
            assert "Cannot load" in notice()
            failure = client.post(CHAT, json=HELLO)
            assert failure.status_code == 400 and "model.gguf does not exist" in failure.text
        health = client.get("/health")
        assert health.status_code == 503 and "model_not_loaded" in health.text and "model.gguf" not in health.text
        (home / "away").rename(model)
        assert client.get("/props").json()["model_alias"] == "model"
        assert client.get("/health").status_code == client.post(CHAT, json=HELLO).status_code == 200
        assert "Cannot load" in notice() and notice().endswith("ERRNO=0")


def test_no_limit_of_systemds_can_shut_the_socket():
    assert settings_of(PACKAGED / SERVICE, "StartLimitIntervalSec") == [["0"]]
    assert settings_of(PACKAGED / SOCKET, "TriggerLimitIntervalSec") == [["0"]]
    assert settings_of(PACKAGED / SOCKET, "FlushPending") == [["yes"]]


@needs_systemd
def test_a_service_that_has_lost_its_card_does_not_take_the_cpu(home, localspec, tiny_llama, monkeypatch):
    port, real = free_port(), EngineWorker.load_once
    with monkeypatch.context() as patch:
        patch.setattr(EngineWorker, "load_once", lambda worker: replace(real(worker), device=CARD))
        assert localspec("service", "install", tiny_llama, "-c", 256, "-t", 1, "--port", port)[0] == 0
    with activated(home, port) as (client, notice):
        error = client.post(CHAT, json=HELLO).json()["error"]
        assert error["code"] == "model_not_loaded" and f"installed on {CARD}" in error["message"]
        assert [CARD in notice() for _ in range(4)] == [False, True, False, True]


def test_a_service_refuses_the_cpu_only_for_a_card_that_it_should_have(monkeypatch):
    auto = EngineOptions("smollm2-135m")
    with using_emulator() as runtime:
        runtime.show_in_sysfs()
        runtime.set_cards()
        require_card(auto)  # the install saw this too, and warned
        with monkeypatch.context() as patch:
            patch.setattr(os, "access", lambda *_: False)  # root may open anything
            with pytest.raises(LocalspecError, match=rf"/dev/kfd.*\n.*restart user@{os.getuid()}.service") as caught:
                require_card(auto)
            assert "log in again" not in str(caught.value)
            require_card(replace(auto, device="cpu"))

        assert card_record("cpu (avx2, 2 threads)") == {}
        monkeypatch.setenv(*card_record(CARD).popitem())
        with pytest.raises(LocalspecError, match=r"installed on.* finds no graphics card"):
            require_card(auto)
        runtime.set_cards("gfx1201:32624")
        require_card(auto)
        with open_driver("hip", None) as driver:
            assert card_record(str(driver.card))


def test_a_passed_socket_that_others_can_reach_needs_a_key(monkeypatch):
    with socket.socket() as unbound:  # its address is 0.0.0.0, and it never listens
        monkeypatch.setattr(listening, "_FIRST_PASSED_DESCRIPTOR", os.dup(unbound.fileno()))
    monkeypatch.setenv("LISTEN_PID", str(os.getpid()))
    monkeypatch.setenv("LISTEN_FDS", "1")
    with pytest.raises(LocalspecError, match="needs a key"):
        listening.open_sockets(Settings(port=0))


def test_an_install_takes_a_llama_server_line_and_ps_does_not_start_it(home, localspec, tiny_llama, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setenv("LLAMA_API_KEY", "sesame")
    line = ["-m", tiny_llama, "-ngl", 99, "--temp", 0.6, "-rea", "off", "-a", "mine", "--port", 4321]
    assert localspec("service", "install", *line)[0] == 0
    service = units_in(home)[0].read_text()
    assert all(word in service for word in ("--temp=0.6", "enable_thinking", "--alias=mine", "--api-key-file"))
    assert "--cache-type-k" not in service  # so that the model's entry may set it
    monkeypatch.setattr("httpx2.Client", lambda **_: pytest.fail("A connection would start the service."))
    assert localspec("ps")[1].split()[-7:] == ["-", "sleeping", "-", "-", "-", "-", "http://127.0.0.1:4321"]
    assert localspec("stop")[0] == 0


def test_ps_does_not_start_a_service_that_the_variable_calls_localhost(home, localspec, monkeypatch):
    manager.install([], "127.0.0.1", 4321, None, {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setenv("LOCALSPEC_URL", "localhost:4321/v1")
    monkeypatch.setattr("httpx2.Client", lambda **_: pytest.fail("A connection would start the service."))
    assert [line.split()[-1] for line in localspec("ps")[1].splitlines()] == ["SERVER", "http://127.0.0.1:4321"]


@pytest.mark.parametrize("name", ["LOCALSPEC_OWN_MODELS_ONLY", "LMSTUDIO_HOME", "CUDA_HOME", "CUDA_PATH"])
def test_the_unit_sees_the_models_and_the_toolkit_that_the_install_saw(home, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    manager.install([], "127.0.0.1", 4321, None, {})
    assert [f"{name}=1"] in settings_of(units_in(home)[0], "Environment")


def test_the_old_service_listens_again_if_the_new_units_cannot_be_written(home, localspec, tiny_llama, monkeypatch):
    manager.install([], "127.0.0.1", 4321, None, {})
    monkeypatch.setenv("ROCM_PATH", "/caf\udce9")
    status, _, errors = localspec("service", "install", tiny_llama, "-c", 256, "-t", 1, "--port=4321")
    assert status == 1 and "must be UTF-8" in errors
    assert changes(home)[-2:] == ["stop localspec.socket localspec.service", "start localspec.socket"]


def test_an_install_names_the_vision_tower_from_any_folder(home, localspec, seeing, monkeypatch):
    monkeypatch.chdir(seeing.mmproj.parent)
    assert localspec("service", "install", seeing.path, "-mm", seeing.mmproj.name, "-c", 256, "--port=4321")[0] == 0
    assert f'"--mmproj={seeing.mmproj}"' in units_in(home)[0].read_text()


def test_install_status_and_uninstall(home, localspec, tiny_llama, monkeypatch):
    assert localspec("service", "status")[0] == 3
    monkeypatch.chdir(tiny_llama.parent)
    options = [tiny_llama.name, "-md", f"lookup,{tiny_llama.name}", "-c", 256, "--idle-unload=600", "--port=4321"]
    status, out, _ = localspec("service", "install", *options, "--api-key=sesame")
    assert status == 0 and "http://127.0.0.1:4321" in out and "loginctl enable-linger" in out
    assert changes(home) == ["daemon-reload", "daemon-reload", "enable --now localspec.socket"]
    service, listener = (path.read_text() for path in units_in(home))
    assert f'"--" "{tiny_llama}"' in service and f'"--draft=lookup,{tiny_llama}"' in service
    assert '"--idle-unload=600.0"' in service and "sesame" not in service
    assert "ListenStream=127.0.0.1:4321\n" in listener
    key = home / "config/localspec/service-api-key"
    assert (key.read_text(), key.stat().st_mode & 0o777) == ("sesame\n", 0o600)

    status, _, errors = localspec("service", "install", "no-such-model")
    assert status == 1 and "no model called" in errors and units_in(home)[0].read_text() == service
    assert changes(home)[1:] == ["stop localspec.socket localspec.service", "start localspec.socket"]

    monkeypatch.setenv("LINGER", "yes")
    status, out, _ = localspec("service", "status")
    assert status == 0 and "Lingering is on" in out
    monkeypatch.setenv("SERVICE_STATE", "failed")
    assert localspec("service", "status")[0] == 3
    monkeypatch.setenv("SERVICE_STATE", "active")
    assert localspec("service", "status")[0] == 0
    monkeypatch.setenv("ERRNO", "5")
    assert localspec("service", "status")[0] == 3

    assert localspec("service", "uninstall")[:2] == (0, "Removed the service.\n")
    assert "disable --now localspec.socket localspec.service" in changes(home)
    assert not any(path.exists() for path in (*units_in(home), key))
    assert "not installed" in localspec("service", "uninstall")[1]


def test_a_unit_of_the_users_own_is_left_alone(home, localspec):
    units_in(home)[0].parent.mkdir(parents=True)
    units_in(home)[0].write_text("[Service]\n")
    for command in (["install", "no-such-model"], ["uninstall"]):
        status, _, errors = localspec("service", *command)
        assert status == 1 and "not written by localspec" in errors
    assert units_in(home)[0].read_text() == "[Service]\n"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [([], "systemd user session"), (["--host=0.0.0.0"], "needs a key"), (["--port=0"], "fixed place")],
)
def test_a_refused_install_writes_nothing(home, localspec, arguments, named):
    (home / "no-session").touch()
    status, _, errors = localspec("service", "install", "no-such-model", *arguments)
    assert status == 1 and named in errors and len(errors.splitlines()) <= 2
    assert not (home / "config").exists()


def test_the_build_ships_the_units(tmp_path):
    root = Path(__file__).parents[2]
    command = [
        sys.executable,
        "setup.py",
        "-q",
        "egg_info",
        "--egg-base",
        tmp_path,
        "build_py",
        "--build-lib",
        tmp_path,
    ]
    subprocess.run(command, cwd=root, check=True, capture_output=True)
    shipped = {path.name: path.read_text() for path in (tmp_path / "localspec/service/units").iterdir()}
    assert shipped == {path.name: path.read_text() for path in (root / "systemd").iterdir()}
