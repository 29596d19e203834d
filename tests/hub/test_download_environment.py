"""Proxies, certificates, HF_ENDPOINT and tokens."""

# ruff: noqa: F811

import os
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import trustme
from hub.mock_hub import MockHub, answer
from hub.mock_proxy import MockProxy
from hub.test_download import MODEL, hub, point_at  # noqa: F401
from hub.test_download_faults import failure, fetches_it
from huggingface_hub import constants

from localspec.hub.proxies import proxy_for

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def proxy():
    with MockProxy() as server:
        yield server


@pytest.fixture
def secure_hub(hub, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    with MockHub(tls) as server:
        server.files = hub.files
        point_at(server.url, monkeypatch)
        yield server


@pytest.fixture
def sends_tokens(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)


@pytest.mark.parametrize("variable", ["ALL_PROXY", "all_proxy", "HTTPS_PROXY"])
@pytest.mark.parametrize("form", ["socks5://{}", "socks5h://{}", "socks://{}/", " SOCKS5://{} ", "http://{}", "{}"])
def test_a_proxy_carries_every_request(secure_hub, proxy, monkeypatch, variable, form):
    monkeypatch.setenv(variable, form.format(proxy.address))
    assert fetches_it()
    assert proxy.carried == [("socks" if "socks" in form.lower() else "http", "127.0.0.1")] * secure_hub.requests


def test_a_socks_proxy_resolves_names_and_takes_a_password(hub, proxy, monkeypatch):
    point_at(hub.url.replace("127.0.0.1", "hub.invalid"), monkeypatch)
    proxy.login = b"me", b"se@cret"
    monkeypatch.setenv("ALL_PROXY", f"socks5h://me:wrong@{proxy.address}")
    error = failure()
    assert error.match(f"the proxy {proxy.address} from ALL_PROXY .Invalid username/password")
    assert "wrong" not in str(error.value)
    monkeypatch.setenv("ALL_PROXY", f"socks5h://me:se%40cret@{proxy.address}")
    assert fetches_it()
    assert ("socks", "hub.invalid") in proxy.carried


@pytest.mark.parametrize(
    "value",
    [
        "socks4://127.0.0.1:1",
        "ftp://me:secret@127.0.0.1",
        "http://",
        "http://[",
        "127.0.0.1:port",
        "127.0.0.1:99999",
        "127.0.0.1:-1",
        "http://a..invalid",
        "not a proxy",
        '"http://127.0.0.1:1"',
        "\udcff",
    ],
    ids=ascii,
)
def test_a_malformed_proxy_matters_only_where_it_would_be_used(hub, monkeypatch, value):
    monkeypatch.setenv("http_proxy", value)
    error = failure()
    assert error.match("^http_proxy is not the address of an HTTP or SOCKS5 proxy")
    assert "secret" not in str(error.value) and hub.requests == 0
    monkeypatch.setenv("HTTPS_PROXY", value)
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.0/8,::1")
    assert fetches_it()


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("a.invalid, *", "hub.invalid", True),
        ("hub.invalid", "cdn.hub.invalid", True),
        ("*.hub.invalid", "cdn.hub.invalid", True),
        ("HUB.invalid:8080", "hub.invalid:8080", True),
        ("https://hub.invalid", "hub.invalid", True),
        ("::1", "[::1]:8080", True),
        ("hub.invalid", "myhub.invalid", False),
        ("hub.invalid:8080", "hub.invalid:8081", False),
        ("127.0.0.0/24,[,,", "127.0.1.1", False),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, host, exempt):
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(httpx2.URL(f"https://{host}/")) is None) == exempt


@pytest.mark.parametrize("scheme", ["socks5", "http", "https"])
@pytest.mark.parametrize("refusal", [None, b"", b"\5\xff", b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n"])
def test_a_proxy_that_fails_is_named(secure_hub, proxy, monkeypatch, scheme, refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy.refusal = refusal
        address = f"127.0.0.1:{closed.getsockname()[1]}" if refusal is None else proxy.address
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{address}")
        assert failure().match(f"through the proxy {address} from HTTPS_PROXY")
    assert secure_hub.requests == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "certificates in SSL_CERT_FILE.*No such file"),
        (b"", "certificates in SSL_CERT_FILE.*not in PEM form"),
        (trustme.CA().cert_pem.bytes(), "certificate of 127.* is not trusted by SSL_CERT_FILE"),
    ],
    ids=["absent", "empty", "another authority"],
)
def test_bad_certificates_are_named_and_matter_only_to_https(hub, secure_hub, tmp_path, monkeypatch, content, words):
    if content is not None:
        (tmp_path / "other.pem").write_bytes(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
    assert failure().match(words)
    assert (hub.waits, secure_hub.requests) == ([], 0)
    point_at(hub.url, monkeypatch)
    assert fetches_it()


@pytest.mark.parametrize(
    "endpoint", ["", "hub.invalid", "ftp://hub.invalid", "http://", "http://[", "http://a:b", "http://127.0.0.1:1 "]
)
def test_a_malformed_endpoint(monkeypatch, endpoint):
    point_at(endpoint, monkeypatch)
    assert failure().match("^HF_ENDPOINT is not a web address")


@pytest.mark.usefixtures("sends_tokens")
def test_the_token_goes_to_the_hub_alone_and_a_refused_one_is_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", " hf_secret\n")
    hub.faults["listing"] = [answer(401, {"X-Error-Message": "Invalid credentials in Authorization header"})]
    assert failure().match("Invalid credentials.*to your token")
    hub.storage_url = hub.url.replace("127.0.0.1", "localhost")
    assert fetches_it()
    assert hub.tokens == dict.fromkeys(["listing", "head", "redirect"], "Bearer hf_secret") | {"storage": None}


@pytest.mark.usefixtures("sends_tokens")
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("“hf_secret”".encode(), "a character that no token has"),
        (b"hf_\x1bsecret", "a character that no token has"),
        ("hf_secret".encode("utf-16"), "Cannot read your token"),
    ],
)
def test_a_malformed_token_is_named_but_not_shown(content, words):
    Path(constants.HF_TOKEN_PATH).write_bytes(content)
    error = failure()
    assert error.match(words) and "secret" not in str(error.value)


@pytest.mark.parametrize(("variable", "value"), [("HF_HUB_DOWNLOAD_TIMEOUT", "30s"), ("HF_HUB_ETAG_TIMEOUT", "")])
def test_a_malformed_time_out(variable, value):
    command = [sys.executable, "-m", "localspec", "pull", MODEL]
    said = subprocess.run(command, env=os.environ | {variable: value}, capture_output=True, text=True).stderr
    assert said == f"localspec: {variable} must be a whole number of seconds, not {value!r}. Correct or unset it.\n"


def test_a_time_out_may_be_endless(monkeypatch):
    for variable in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
        monkeypatch.setenv(variable, str(10**20))
        monkeypatch.setattr(constants, variable, 10**20)
    assert fetches_it()
