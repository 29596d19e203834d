"""Fills in the packaged units."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from localspec.errors import LocalspecError

PACKAGED = Path(__file__).with_name("units")
SERVICE, SOCKET = "localspec.service", "localspec.socket"
MARK = "# Written by `localspec service install`, format 1. The next install replaces it.\n"


def service_unit(command: Sequence[str], environment: Mapping[str, str]) -> str:
    # The colon keeps systemd from expanding $NAME in the arguments.
    lines = [f"ExecStart={' '.join(map(_quoted, [':' + command[0], *command[1:]]))}"]
    lines += [f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()]
    return _filled(SERVICE, "ExecStart", "\n".join(lines))


def socket_unit(address: str, port: int) -> str:
    return _filled(SOCKET, "ListenStream", f"ListenStream={f'[{address}]' if ':' in address else address}:{port}")


def _filled(unit: str, setting: str, replacement: str) -> str:
    return MARK + re.sub(f"(?m)^{setting}=.*$", lambda _: replacement, (PACKAGED / unit).read_text())


def _quoted(word: str) -> str:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise LocalspecError(f"A unit file must be UTF-8, and {word!a} is not. Rename it.") from None
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'
