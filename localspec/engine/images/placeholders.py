"""Takes a chat's images through its template: each goes in as a marker in the text, and comes out as pad tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from localspec.cache.images import PromptImage
from localspec.engine.events import PromptTooLongError
from localspec.engine.images.preprocessing import Preprocessor, ScaledImage
from localspec.engine.requests import MAX_IMAGES, Chat, Image
from localspec.errors import ImageError
from localspec.text.templates.template import ChatTemplate

NOTE = "[Content of type image was left out here: you cannot read it.]"


class ImageTokens(NamedTuple):
    start: int
    pad: int
    end: int


class Vision(NamedTuple):
    preprocessor: Preprocessor
    tokens: ImageTokens


class Placeholders:
    """Of one chat. `vision` is else the reason why the model sees no image.

    With a `context` the images are decoded, unless they alone overflow it. Without one they are only measured.
    """

    def __init__(self, chat: Chat, vision: Vision | str, context: int | None, warn: Callable[[str], None]) -> None:
        self._chat, self._vision, self._warn = chat, vision, warn
        images = [part for each in chat.messages for part in _parts(each) if isinstance(part, Image)]
        if len(images) > MAX_IMAGES:
            raise ImageError(f"The request has {len(images):,} images, and the most is {MAX_IMAGES}. Leave some out.")
        self._lengths: dict[int, int] = {}  # in tokens, of those that the model will see, by their place in the chat
        self._scaled: dict[int, ScaledImage] = {}
        for index, image in enumerate(images):
            with self._reading(index, image):
                self._lengths[index] = self._preprocessor.tokens(image.data)
        if context is None:
            return
        if (total := sum(self._lengths.values())) >= context:
            raise PromptTooLongError(total, context)
        for index in reversed([*self._lengths]):  # the newest first, as only it can fail the request
            with self._reading(index, images[index]):
                self._scaled[index] = self._preprocessor.scaled(images[index].data)

    def messages(self, template: ChatTemplate) -> list[dict[str, Any]]:
        """With a string as each content. As in Qwen's own template, nothing parts an image from the text beside it."""
        messages, index, seen = [], 0, 0
        for message in self._chat.messages:
            text, after_text = "", False
            for part in _parts(message):
                if isinstance(part, str) or index not in self._lengths:
                    text, after_text = text + "\n" * after_text + (part if isinstance(part, str) else NOTE), True
                else:
                    label = f"Picture {(seen := seen + 1)}: " if self._chat.variables.get("add_vision_id") else ""
                    text, after_text = text + label + template.image_marker(index), False
                index += isinstance(part, Image)
            messages.append({**message, "content": text})
        return messages

    def expanded(self, rendered: list[int]) -> tuple[list[int], list[PromptImage]]:
        """From the template's ids, in which image i is ~i."""
        if isinstance(self._vision, str) or not self._lengths:
            return rendered, []
        ids, images, (start, pad, end) = list[int](), list[PromptImage](), self._vision.tokens
        for token in rendered:
            if token >= 0:
                ids.append(token)
                continue
            if scaled := self._scaled.get(~token):
                first, offset = len(ids) + 1, images[-1].rope_offset if images else 0
                images.append(PromptImage(first, first + offset, **vars(scaled)))
            ids += start, *[pad] * self._lengths[~token], end
        return ids, images

    @property
    def _preprocessor(self) -> Preprocessor:
        if isinstance(self._vision, str):
            raise ImageError(self._vision)
        return self._vision.preprocessor

    @contextmanager
    def _reading(self, index: int, image: Image) -> Iterator[None]:
        """Clients resend their history, so an old image that cannot be read must not fail the request."""
        try:
            yield
        except ImageError as error:
            if image.is_new:
                refusal = ImageError(f"The image{' ' * bool(image.name)}{image.name} cannot be read. {error}")
                refusal.gist, refusal.image_name = error.gist, image.name
                raise refusal from None
            self._lengths.pop(index, None)
            self._warn(f"An earlier image, or a tool's, reaches the model only as a note. {error}")


def _parts(message: Mapping[str, Any]) -> Sequence[str | Image]:
    content = message.get("content") or ""
    return [content] if isinstance(content, str) else content
