"""Images cross the channel apart from their calls, and once for all that are under way, such as a request's choices."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from localspec.engine.requests import Chat, Image, Render
from localspec.engine.worker.messages import Forget, Keep
from localspec.process import AsyncChannel

Body = TypeVar("Body")


class SentImages:
    """The parent's side. A file's key is its id, so it is held for as long as the worker has it."""

    def __init__(self, channel: AsyncChannel) -> None:
        self._channel = channel
        self._files: dict[int, list[bytes]] = {}  # by a call's id
        self._uses: Counter[int] = Counter()

    def count(self, call_id: int) -> int:
        return len(self._files.get(call_id, ()))

    def send(self, call_id: int, body: Body) -> Body:
        """Sends the files that the worker lacks. In the body that is to follow them, an image has its key as data."""

        def sent(image: Image) -> Image:
            if not self._uses[key := id(image.data)]:
                self._channel.send((key, Keep()))
                self._channel.send_bytes(image.data)
            self._uses[key] += 1
            self._files.setdefault(call_id, []).append(image.data)
            return replace(image, data=key.to_bytes(8))

        return _with_images(body, sent)

    def release(self, call_id: int) -> None:
        for key in map(id, self._files.pop(call_id, ())):
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key]
                self._channel.send((key, Forget()))


def with_files(body: Body, files: dict[int, bytes]) -> Body:
    """The worker's side."""
    return _with_images(body, lambda image: replace(image, data=files[int.from_bytes(image.data)]))


def _with_images(body: Body, change: Callable[[Image], Image]) -> Body:
    field = "chat" if isinstance(body, Render) else "prompt"
    if not isinstance(chat := getattr(body, field, None), Chat):
        return body
    messages = [
        message
        if isinstance(content := message.get("content") or "", str)
        else {**message, "content": [change(part) if isinstance(part, Image) else part for part in content]}
        for message in chat.messages
    ]
    return cast(Body, replace(cast(Any, body), **{field: replace(chat, messages=messages)}))
