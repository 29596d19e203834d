"""Installs, inspects and removes the user units, through systemctl."""

import getpass
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from localspec.errors import LocalspecError
from localspec.files.replace import replace_file
from localspec.service.unit_files import MARK, SERVICE, SOCKET, service_unit, socket_unit

# A service inherits nothing from the shell, and these decide which files and which cards it sees.
_PASSED_ON = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"),
    *("OLLAMA_MODELS", "LMSTUDIO_HOME", "LLAMA_CACHE", "LOCALSPEC_OWN_MODELS_ONLY"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("ROCM_PATH", "HIP_PATH", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"),
    *("HSA_OVERRIDE_GFX_VERSION", "GPU_MAX_HW_QUEUES"),
    *("LOCALSPEC_HIP_LIBRARY", "LOCALSPEC_CUDA_LIBRARY", "LOCALSPEC_GRAPHS", "LOCALSPEC_PREFILL", "LOCALSPEC_EXCHANGE"),
    *("LOCALSPEC_GPU_TIMEOUT", "LOCALSPEC_CACHE_DISK_PATH", "HIP_FORCE_DEV_KERNARG", "LOCALSPEC_EXPERT_PREFETCH"),
)


@dataclass(frozen=True)
class Status:
    listening: bool
    address: str
    service: str  # its state, as systemd words it
    failed: bool  # it has ended badly, or it runs but could not load its model
    running: bool  # it is up, or is starting


def unit_folder() -> Path:
    return platformdirs.user_config_path("systemd") / "user"


def key_path() -> Path:
    return platformdirs.user_config_path("localspec") / "service-api-key"


def check_manager() -> None:
    """Raises unless there is a user manager, and any units of these names are localspec's to replace."""
    for path in (unit_folder() / SERVICE, unit_folder() / SOCKET):
        if path.is_symlink() or (path.exists() and not path.read_bytes().startswith(MARK[:40].encode())):
            raise LocalspecError(f"{path} was not written by localspec, so it is left alone. Move it away first.")
    _systemctl("daemon-reload")


@contextmanager
def paused() -> Iterator[None]:
    """Stops any service that is there, to free the card. If what follows fails, it listens again as before."""
    state = status()
    if installed := _installed_units():
        _systemctl("stop", *installed)
    try:
        yield
    except BaseException:
        if state and state.listening:
            _systemctl("start", SOCKET)
        raise


def install(
    arguments: Sequence[str], address: str, port: int, api_key: str | None, variables: Mapping[str, str]
) -> None:
    """`arguments` are those of `localspec serve`. The key stays out of the unit and out of the process list."""
    command = [sys.executable, "-P", "-m", "localspec", "serve", *([f"--api-key-file={key_path()}"] if api_key else [])]
    environment = {name: os.environ[name] for name in _PASSED_ON if os.environ.get(name)} | dict(variables)
    units = {SERVICE: service_unit([*command, *arguments], environment), SOCKET: socket_unit(address, port)}
    if api_key:
        replace_file(key_path(), api_key.encode() + b"\n", private=True)
    else:
        key_path().unlink(missing_ok=True)
    for name, text in units.items():
        replace_file(unit_folder() / name, text.encode())
    _systemctl("daemon-reload")
    _run("systemctl", "--user", "reset-failed", SERVICE, SOCKET)  # it fails where there is nothing to reset
    _systemctl("enable", "--now", SOCKET)


def uninstall() -> bool:
    """Returns whether there was anything to remove. Models and drop-ins stay."""
    if not (installed := _installed_units()):
        return False
    check_manager()
    _systemctl("disable", "--now", *installed)
    for path in (*(unit_folder() / name for name in installed), key_path()):
        path.unlink(missing_ok=True)
    _systemctl("daemon-reload")
    return True


def status() -> Status | None:
    """None if it is not installed. It asks only systemd, as a connection would start the service."""
    if not _installed_units():
        return None
    socket, service = _properties(SOCKET), _properties(SERVICE)
    state = ": ".join(filter(None, [service.get("ActiveState"), service.get("StatusText")]))
    address = socket.get("Listen", "").removesuffix(" (Stream)")
    cannot_load = service.get("ActiveState") == "active" and service.get("StatusErrno", "0") != "0"
    failed = service.get("ActiveState") == "failed" or cannot_load
    running = service.get("ActiveState") in ("active", "activating")
    return Status(socket.get("ActiveState") == "active", address, state, failed, running)


def describe_lingering() -> str:
    user = getpass.getuser()
    if _run("loginctl", "show-user", user, "--property=Linger", "--value").stdout.strip() == "yes":
        return "Lingering is on: the service is there from boot, and stays when you log out."
    return (
        "Lingering is off: the service stops when you log out. "
        f"To turn it on, run: loginctl enable-linger {shlex.quote(user)}"
    )


def _installed_units() -> list[str]:
    return [name for name in (SOCKET, SERVICE) if (unit_folder() / name).exists()]


def _properties(unit: str) -> dict[str, str]:
    lines = _systemctl("show", unit, "--property=ActiveState,StatusText,StatusErrno,Listen").splitlines()
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not installed")


def _systemctl(*arguments: str) -> str:
    result = _run("systemctl", "--user", *arguments)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2].rstrip(".")
        cure = f"See: journalctl --user -u {SOCKET} -u {SERVICE}"
        if arguments == ("daemon-reload",):
            cure = "The service needs a systemd user session: log in directly, not through su. Or run: localspec serve"
        raise LocalspecError(f"systemctl --user {arguments[0]} failed: {cause}.\n{cure}")
    return result.stdout
