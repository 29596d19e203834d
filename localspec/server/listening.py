"""The server's sockets, and systemd's two protocols: socket activation and notification."""

import errno
import logging
import os
import socket

from localspec.errors import LocalspecError
from localspec.server.settings import Settings

_FIRST_PASSED_DESCRIPTOR = 3

log = logging.getLogger(__name__)


def is_socket_activated() -> bool:
    """Until open_sockets has taken them."""
    count = os.environ.get("LISTEN_FDS", "")
    return os.environ.get("LISTEN_PID") == str(os.getpid()) and count.isdecimal() and int(count) > 0


def open_sockets(settings: Settings) -> list[socket.socket]:
    """Those that systemd passed, or else a new one."""
    activated, count = is_socket_activated(), os.environ.pop("LISTEN_FDS", "")
    os.environ.pop("LISTEN_PID", None)
    if activated:
        passed = [socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR + index) for index in range(int(count))]
        for each in passed:
            if each.family != socket.AF_UNIX:
                settings.require_key_for(each.getsockname()[0])
        return passed
    settings.require_key_for(settings.host)
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        # It sets SO_REUSEADDR, so a restart can bind at once.
        return [socket.create_server((settings.host, settings.port), family=family, backlog=2048)]
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LocalspecError(
                f"Port {settings.port} is in use, perhaps by the service (see: localspec service status). "
                "Stop what holds it, or choose another with --port."
            ) from None
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise LocalspecError(
            f"Cannot listen on {settings.host} port {settings.port}: {cause}. Check --host and --port."
        ) from None


def describe(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"the socket {listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Notifier:
    """Tells systemd how the service is doing. Outside systemd it does nothing."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # the worker must not inherit it
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def send(self, **fields: str) -> None:
        if not self._address:
            return
        message = "\n".join(f"{name}={' '.join(value.split())}" for name, value in fields.items())
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(errors="replace"), self._address)
        except OSError as error:
            log.warning("Cannot notify systemd: %s", error.strerror)
