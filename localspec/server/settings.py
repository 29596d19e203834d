"""How a server is set up, and its fixed limits. Cheap to import."""

import ipaddress
import re
from dataclasses import dataclass, field

from localspec.errors import LocalspecError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9931

MAX_BODY_BYTES = 128 << 20  # of a conversation
MAX_TEXT_BYTES = 16 << 20  # of any other body, and of a conversation without its images
MAX_HELD_BYTES = 512 << 20  # of all the bodies above MAX_TEXT_BYTES that are being read, wait or run
MAX_HEADER_BYTES = 128 << 10
MAX_NESTING = 64
MAX_VALUES = 1_200_000  # in a body: room for the ids of a context of 2**20 tokens
MAX_CONTAINERS = 100_000
MAX_CONNECTIONS = 512
MAX_WAITING = 64  # beyond those that the slots hold. Each choice counts
MAX_CHOICES = 32
MAX_STOP_STRINGS = 256


@dataclass(frozen=True)
class Settings:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    api_key: str | None = field(default=None, repr=False)
    idle_unload: float | None = None  # seconds
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # of the server's own model, which goes by the first
    embedding_model: str | None = None
    embedding_device: str | None = None

    def require_key_for(self, host: str) -> None:
        if not (self.api_key or is_loopback(host)):
            raise LocalspecError(
                f"Other machines can reach {host or 'every address'}, so the server needs a key. "
                "Add --api-key-file FILE or --api-key KEY, or leave out --host."
            )


def base_url(url: str) -> str:
    """Of a server's address as a user types it."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not re.fullmatch(r"https?://[^\s?#]+", base):
        raise LocalspecError(f"{url!r} is no server's address. It should be like http://{DEFAULT_HOST}:{DEFAULT_PORT}.")
    return base


def reachable(url: str) -> str:
    """Of an address that a server listens on, which may stand for all of this machine's."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    return host.lower() == "localhost" or bool(address and address.is_loopback)


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
