"""The HTTP transport to the hub, with the proxies and certificates that the environment names.

httpx2 refuses to make a client if any proxy variable is invalid, even one that no request would use, and its
errors do not say that a proxy was involved. So the proxy is chosen here, for each request.
"""

import ipaddress
import os
import ssl
from contextlib import suppress
from dataclasses import dataclass
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2

from localspec.errors import LocalspecError

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")
_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Proxy:
    variable: str
    url: httpx2.URL

    def __str__(self) -> str:
        return f"the proxy {host_of(self.url)} from {self.variable}"


class RoutedTransport(httpx2.BaseTransport):
    def __init__(self) -> None:
        self._transports: dict[tuple[str, Proxy | None], httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        timeouts = request.extensions.get("timeout", {})  # a huge one means "none", but would overflow a socket
        request.extensions["timeout"] = {kind: each and min(each, _DAY_SECONDS) for kind, each in timeouts.items()}
        route = request.url.scheme, proxy_for(request.url)
        if route not in self._transports:
            self._transports[route] = _transport(*route)
        return self._transports[route].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


def proxy_for(url: httpx2.URL) -> Proxy | None:
    settings = getproxies()
    kind = next((kind for kind in (url.scheme, "all") if settings.get(kind, "").strip()), None)
    if kind is None or _is_exempt(url, settings.get("no", "")):
        return None
    variable = f"{kind}_proxy" if os.environ.get(f"{kind}_proxy") else f"{kind.upper()}_PROXY"
    scheme, _, address = settings[kind].strip().rpartition("://")
    scheme = {"": "http", "socks": "socks5"}.get(scheme.lower(), scheme)  # GNOME writes socks://
    if not (proxy := parse_url(f"{scheme}://{address}", _PROXY_SCHEMES)):  # its text may hold a password
        raise LocalspecError(
            f"{variable} is not the address of an HTTP or SOCKS5 proxy. "
            "Write it as http://HOST:PORT or socks5://HOST:PORT, or unset it."
        )
    return Proxy(variable, proxy)


def parse_url(text: str, schemes: tuple[str, ...]) -> httpx2.URL | None:
    """None unless it is a valid URL with one of these schemes."""
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(text)
        host = url.raw_host.decode().encode("idna")  # as the resolver will, which refuses an empty label
        if url.scheme in schemes and host and b"%" not in host and " " not in text and 0 <= (url.port or 0) < 1 << 16:
            return url
    return None


def host_of(url: httpx2.URL) -> str:
    """host:port, without credentials or a signed query."""
    return url.netloc.decode()


def _is_exempt(url: httpx2.URL, no_proxy: str) -> bool:
    entries = [entry.strip().rpartition("://")[2] for entry in no_proxy.split(",")]
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False):
                return True
    names = ",".join(entry.removeprefix("*") for entry in entries)
    return "*" in entries or bool(proxy_bypass_environment(host_of(url), {"no": names}))


def _transport(scheme: str, proxy: Proxy | None) -> httpx2.HTTPTransport:
    """The certificates are read only for a route that needs them."""
    through = None
    if proxy:
        through = httpx2.Proxy(proxy.url, ssl_context=_certificates() if proxy.url.scheme == "https" else None)
    return httpx2.HTTPTransport(proxy=through, verify=_certificates() if scheme == "https" else False)


def _certificates() -> ssl.SSLContext:
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        cause = "it is not in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        place = f"SSL_CERT_FILE, {path}" if (path := os.environ.get("SSL_CERT_FILE")) else "the system's store"
        raise LocalspecError(f"Cannot read the certificates in {place}: {cause}. Correct that.") from None
