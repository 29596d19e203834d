"""A proxy on the loopback interface that speaks SOCKS5 and HTTP, and connects only to that interface."""

import select
import socket
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from hub.mock_hub import Serving


class MockProxy(Serving, ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.login = None  # (user, password) that SOCKS requires
        self.refusal = None  # the bytes that it answers to anything
        self.carried = []  # (protocol, host) of each connection


class _Handler(BaseRequestHandler):
    def handle(self):
        client, opening = self.request, self.request.recv(1 << 16)
        if self.server.refusal is not None:
            return client.sendall(self.server.refusal)
        if opening[0] == 5:
            return self._socks(client)
        method, target = opening.decode().split()[:2]
        if method == "CONNECT":
            host, port = target.split(":")
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            return self._carry("http", host, int(port))
        return self._carry("http", urlsplit(target).hostname, urlsplit(target).port, opening)

    def _socks(self, client):
        client.sendall(b"\5\2" if self.server.login else b"\5\0")
        if self.server.login:
            right = client.recv(512) == b"\1" + b"".join(bytes([len(each)]) + each for each in self.server.login)
            client.sendall(b"\1\0" if right else b"\1\1")
        request = client.recv(512)
        host = socket.inet_ntoa(request[4:8]) if request[3] == 1 else request[5:-2].decode()
        client.sendall(b"\5\0\0\1" + bytes(6))
        self._carry("socks", host, int.from_bytes(request[-2:]))

    def _carry(self, protocol, host, port, opening=b""):
        self.server.carried.append((protocol, host))
        with socket.create_connection(("127.0.0.1", port)) as server:
            server.sendall(opening)
            other = {self.request: server, server: self.request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
