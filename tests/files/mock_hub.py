"""As much of the Hugging Face Hub as downloads use, on the loopback interface."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/repo"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.commit = "a" * 40
        self.refusal = None  # (status, error code), the answer to every request for a file
        self.hang_up_after = None  # bytes of each response
        self.honours_ranges = True
        self.corrupts = False
        self.requests = 0
        self.transfers = []  # (file, first byte)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if match := re.fullmatch(f"/api/models/{REPO}(?:/revision/(.*))?", path):
            if match[1] not in (None, "main", "v1", hub.commit):
                return self._refuse(404, "RevisionNotFound")
            info = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self._send(200, {}, json.dumps(info).encode())
        if match := re.fullmatch(f"/{REPO}/resolve/{hub.commit}/(.*)", path):
            return self._refuse(*hub.refusal) if hub.refusal else self._redirect(match[1])
        if path.startswith("/storage/"):
            return self._send_file(path.removeprefix("/storage/"))
        return self._refuse(404, "RepoNotFound")

    do_HEAD = do_GET

    def _redirect(self, name):
        """As the hub does for large files: the description is here, and the content elsewhere."""
        self._send(302, self._description(name) | {"Location": f"{self.server.url}/storage/{name}"})

    def _description(self, name):
        content = self.server.files[name]
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        return {"X-Repo-Commit": self.server.commit, "X-Linked-Etag": etag, "X-Linked-Size": len(content)}

    def _send_file(self, name):
        hub = self.server
        content = hub.files[name][::-1] if hub.corrupts else hub.files[name]
        if self.command == "HEAD":
            return self._send(200, self._description(name), content)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if hub.honours_ranges else None
        first, last = map(int, wanted.groups()) if wanted else (0, len(content) - 1)
        hub.transfers.append((name, first))
        return self._send(206 if wanted else 200, {}, content[first : last + 1], hub.hang_up_after)

    def _refuse(self, status, code):
        self._send(status, {"X-Error-Code": code})

    def _send(self, status, headers, body=b"", limit=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])

    def log_message(self, *arguments):
        pass
