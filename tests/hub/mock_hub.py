"""As much of the Hugging Face Hub as downloads use, on the loopback interface."""

import hashlib
import json
import re
import socket
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/repo"
# The requests of a download: the API's list of files, a file's HEAD, its GET, and the GET that this redirects to.
STEPS = ("listing", "head", "redirect", "storage")
PAGE = b"<!DOCTYPE html>\n<html><body>Sign in to the guest network</body></html>"


class Serving:
    """Runs a socket server for the length of a `with` block."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""


class MockHub(Serving, ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.storage_url = self.url
        self.files = {}
        self.commit = "a" * 40
        self.faults = defaultdict(list)  # by step: functions of the handler, each of which answers one request
        self.hang_up_after = None  # bytes of each response
        self.honours_ranges = True
        self.corrupts = False
        self.requests = 0
        self.transfers = []  # (file, first byte)
        self.tokens = {}  # by step, the last Authorization header


def answer(status, headers=(), body=b"", limit=None):
    return lambda handler: handler.send(status, dict(headers), body, limit)


def page(status=200, headers=()):
    return answer(status, {"Content-Type": "text/html", "ETag": '"65a1-46"'} | dict(headers), PAGE)


def redirect_to_a_page(handler):
    handler.send(302, {"Location": f"http://localhost:{handler.server.server_port}/portal"})


def redirect_loop(handler):
    handler.send(302, {"Location": "/loop"})


def hang_up(handler):
    """Closes the connection without a word."""


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.rfile.close()
    handler.connection.close()


def stay_silent(handler):
    handler.rfile.read(1)  # until the client gives up


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if match := re.fullmatch(f"/api/models/{REPO}(?:/revision/(.*))?", path):
            step, usual = "listing", self._list
        elif match := re.fullmatch(f"/{REPO}/resolve/{hub.commit}/(.*)", path):
            step, usual = "head" if self.command == "HEAD" else "redirect", self._resolve
        elif match := re.fullmatch("/storage/(.*)", path):
            step, usual = "storage", self._send_file
        else:
            unknown = answer(404, {"X-Error-Code": "RepoNotFound"})
            return {"/portal": page(), "/loop": redirect_loop}.get(path, unknown)(self)
        hub.tokens[step] = self.headers["Authorization"]
        fault = hub.faults[step].pop(0) if hub.faults[step] else None
        return fault(self) if fault else usual(match[1])

    do_HEAD = do_GET

    def _list(self, revision):
        hub = self.server
        if revision not in (None, "main", "v1", hub.commit):
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        info = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
        return self.send(200, {}, json.dumps(info).encode())

    def _resolve(self, name):
        """As the hub does: git's own files are served here, and large ones are described here and served elsewhere."""
        if name.endswith(".json"):
            return self._send_file(name)
        return self.send(302, self._description(name) | {"Location": f"{self.server.storage_url}/storage/{name}"})

    def _description(self, name):
        content, commit = self.server.files[name], {"X-Repo-Commit": self.server.commit}
        if name.endswith(".json"):
            in_git = b"blob %d\0%b" % (len(content), content)
            return commit | {"ETag": f'"{hashlib.sha1(in_git).hexdigest()}"'}
        return commit | {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}

    def _send_file(self, name):
        hub = self.server
        content = hub.files[name][::-1] if hub.corrupts else hub.files[name]
        if self.command == "HEAD":
            return self.send(200, self._description(name), content)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if hub.honours_ranges else None
        first, last = map(int, wanted.groups()) if wanted else (0, len(content) - 1)
        hub.transfers.append((name, first))
        headers = {"Content-Range": f"bytes {first}-{last}/{len(content)}"} if wanted else {}
        headers |= self._description(name) if name.endswith(".json") else {"ETag": f'"storage-{hub.requests}"'}
        return self.send(206 if wanted else 200, headers, content[first : last + 1], hub.hang_up_after)

    def send(self, status, headers, body=b"", limit=None):
        """A header that is None is left out."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])

    def log_message(self, *arguments):
        pass
