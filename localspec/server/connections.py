"""Accepts connections, and limits them so that idle ones can neither lock a client out nor use up descriptors."""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

import h11
from starlette.datastructures import Headers
from uvicorn.protocols.http.h11_impl import H11Protocol

from localspec.server.body import JsonAnswer
from localspec.server.errors import ApiError
from localspec.server.guard import has_key
from localspec.server.refusals import Repeats, log_refusal
from localspec.server.settings import MAX_CONNECTIONS, MAX_HEADER_BYTES

FIRST_REQUEST_SECONDS = 60.0
_LINGER_SECONDS = 30.0  # for a client to finish sending what was refused
_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)
log.addFilter(Repeats())


class _Wire:
    """The transport as uvicorn sees it."""

    def __init__(self, transport: asyncio.Transport, is_mid_request: Callable[[], bool]) -> None:
        self._transport, self._is_mid_request = transport, is_mid_request
        self._timer: asyncio.TimerHandle | None = None
        self._ahead = b""
        self.lingering = self.peer_is_done = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def set_timer(self, seconds: float | None, action: Callable[[], None] = lambda: None) -> None:
        """Replaces any earlier timer."""
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, action)

    def watch_for_reset(self) -> None:
        """Nothing reads the socket after its end, so the event loop would not notice."""
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            self.set_timer(_POLL_SECONDS, self.watch_for_reset)

    def write_ahead(self, data: bytes) -> None:
        """Sends now what the next write will begin with."""
        self._transport.write(data)
        self._ahead = data

    def write(self, data: bytes) -> None:
        data, self._ahead = data.removeprefix(self._ahead), b""
        if not self.is_closing():
            self._transport.write(data)

    def is_closing(self) -> bool:
        return self.lingering or self._transport.is_closing()

    def close(self, *, linger: bool = True) -> None:
        """Closing on unread data resets the connection, and the client would see that in place of its refusal."""
        if self.is_closing() or self.peer_is_done or not (linger and self._is_mid_request()):
            self._transport.close()
            return
        self.lingering = True
        self.set_timer(_LINGER_SECONDS, self._transport.abort)
        self._transport.resume_reading()
        try:
            self._transport.write_eof()
        except OSError:
            self._transport.abort()


class Connection(H11Protocol):
    """Always h11. uvicorn prefers httptools where it is installed, which drops the body after `Upgrade: h2c`."""

    def __init__(self, key: str | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._key, self._application, self.app = key, self.app, self._answer
        self._streaming = False
        self.has_shown_key = False
        self.last_active = time.monotonic()

    @property
    def awaits_reply(self) -> bool:
        """A whole request has come with the key, and its client reads what it is sent."""
        return self.has_shown_key and self._owes_reply and not self.flow.write_paused

    @property
    def _owes_reply(self) -> bool:
        return bool(self.cycle) and not (self.cycle.more_body or self.cycle.response_complete)

    def connection_made(self, transport: Any) -> None:
        self._wire = _Wire(transport, lambda: self.conn.their_state in (h11.SEND_BODY, h11.ERROR))
        super().connection_made(self._wire)  # type: ignore[arg-type]
        self._wire.set_timer(FIRST_REQUEST_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # uvicorn leaves it after a reset, and it would hold the buffers
        self._wire.set_timer(None)

    def data_received(self, data: bytes) -> None:
        if self._wire.lingering:
            return
        self._note_activity()
        super().data_received(data)

    def handle_events(self) -> None:
        """HTTP allows empty lines before a request, as after a body from `echo`. h11 does not."""
        if self.conn.their_state is h11.IDLE and (waiting := self.conn.trailing_data[0])[:1] in (b"\r", b"\n"):
            self.conn = h11.Connection(h11.SERVER, MAX_HEADER_BYTES)
            if request := waiting.lstrip(b"\r\n"):
                self.conn.receive_data(request)
        super().handle_events()

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client that has hung up looks like one that has only finished sending, until it is sent something."""
        if self._wire.peer_is_done:  # uvicorn has resumed reading
            return self._owes_reply
        self._wire.peer_is_done = True
        if not self._owes_reply:
            return False
        if self.conn.our_state is h11.SEND_RESPONSE:
            self._wire.write_ahead(b"H")  # of whichever status line comes next
        elif self._streaming:
            self._wire.write(self.conn.send(h11.Data(data=b":\n\n")))  # a comment
        self._wire.watch_for_reset()
        return True

    def send_400_response(self, msg: str) -> None:
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            if len(self.conn.trailing_data[0]) > MAX_HEADER_BYTES:
                error = ApiError(431, f"The request's headers are larger than {MAX_HEADER_BYTES >> 10} KiB.")
            else:
                error = ApiError(400, "The request is not valid HTTP/1.1. This server speaks neither TLS nor HTTP/2.")
            log_refusal(dict(self.scope) if self.conn.our_state is h11.SEND_RESPONSE else None, error)
            answer = JsonAnswer(error.body(), headers={"connection": "close"})
            head = h11.Response(status_code=error.status, headers=answer.raw_headers)
            self._wire.write(self.conn.send(head) + bytes(answer.body))
        self._wire.close()

    def on_response_complete(self) -> None:
        self._note_activity()
        super().on_response_complete()
        if self._wire.peer_is_done and not self._owes_reply:
            self._wire.close()

    def shutdown(self) -> None:
        if self._owes_reply:
            super().shutdown()
        else:  # an unfinished request is not waited for
            self._wire.close(linger=False)

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        if not (self._wire.peer_is_done or self._wire.lingering):
            self._wire.set_timer(None)
        self.has_shown_key |= has_key(Headers(scope=scope), self._key)

        async def send_on(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start" and self.conn.they_are_waiting_for_100_continue:
                # The body may never come, and the next request would be taken for it.
                message = message | {"headers": [*message["headers"], (b"connection", b"close")]}
            self._streaming = message.get("more_body", False)
            await send(message)

        await self._application(scope, receive, send_on)

    def _note_activity(self) -> None:
        if self.has_shown_key:  # a stranger gains nothing by sending a byte now and then
            self.last_active = time.monotonic()


async def accept(listener: socket.socket, new: Callable[[], Connection], connections: set[Any]) -> None:
    """One at a time. asyncio's own server takes all that wait, and logs a traceback for each that it cannot."""
    loop = asyncio.get_running_loop()
    # The other half is for the worker's socket and for files.
    most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    listener.setblocking(False)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
            while len(connections) >= most:
                await _make_room(connections)
            await loop.connect_accepted_socket(new, client)
        except OSError as error:
            log.warning("Cannot take a connection: %s", error.strerror)
            await asyncio.sleep(_POLL_SECONDS)


async def _make_room(connections: set[Connection]) -> None:
    """Evicts from the larger group. So strangers cannot push out clients, nor idle clients a new connection."""
    strangers = [each for each in connections if not each.has_shown_key]
    idle = [each for each in connections if each.has_shown_key and not each.awaits_reply]
    if group := max(strangers, idle, key=len):
        min(group, key=lambda each: each.last_active).transport.abort()
        log.warning("Too many connections are open, so the longest silent one was closed")
    await asyncio.sleep(0 if group else _POLL_SECONDS)
