"""Turns a conversation into a prompt with the model file's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.text import read_text
from localspec.gguf.metadata import Metadata
from localspec.text.templates.control_mask import ControlMask
from localspec.text.templates.sandbox import SandboxedTemplate
from localspec.text.tokenizer.id_cache import IdCache
from localspec.text.tokenizer.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, object]]

IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")


def _read(path: Path) -> str:
    source = read_text(path)
    if "messages" not in source or "{%" not in source or source.lstrip()[:14].lower() == "<!doctype html":
        raise LocalspecError(f"{path} is not a Jinja chat template. If it came from a web page, save the raw file.")
    return source.rstrip() if source.rstrip().endswith("%}") else source  # or blank lines would end each prompt


class ChatTemplate:
    """Safe to share between threads. Messages and variables are JSON values."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, file: str | None = None) -> None:
        """A `file` replaces the model's own template."""
        self.source = _read(Path(file)) if file else metadata.string("tokenizer.chat_template", "")  # or empty
        self._path = metadata.path
        self._tokenizer = tokenizer
        self._sandbox = SandboxedTemplate(self.source, file or str(metadata.path))
        self._mask = ControlMask(tokenizer.control_ids)
        self._ids = IdCache(self._encode_text)
        self._image_secret = f"i{secrets.randbelow(10**24):024d}"
        self._image_marker = re.compile(self._image_secret + "([0-9]{4})")
        # What transformers always passes, and templates therefore count on.
        vocabulary = tokenizer.vocabulary
        ids = {"bos_token": vocabulary.bos_id, "eos_token": vocabulary.eos_id, "unk_token": vocabulary.unknown_id}
        spellings = {name: vocabulary.tokens[token_id] for name, token_id in ids.items() if token_id is not None}
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **spellings}

    def image_marker(self, index: int) -> str:
        """Text that a template passes on unchanged, and that no client can guess. In the ids it becomes ~index."""
        return f"{self._image_secret}{index:04d}"

    def render(self, messages: Messages, /, **variables: object) -> tuple[list[int], str]:
        """The prompt's ids, and its text for reading: that no longer shows who wrote a control token.

        As in transformers, there is a BOS only if the template writes one.
        """
        if not self.source:
            raise LocalspecError(
                f"{self._path} has no chat template. "
                "Give one with --chat-template-file, or continue plain text with `localspec run --raw`."
            )
        given = {"messages": messages, **variables}
        masked = self._sandbox.render(self._defaults | {name: self._mask.hide(value) for name, value in given.items()})
        ids: list[int] = []
        pieces = self._image_marker.split(masked)  # text, an image's index, text, ..., text
        for index, piece in enumerate(pieces):
            for part in [~int(piece)] if index % 2 else self._tokenizer.split_at_special(piece):
                ids += [part] if isinstance(part, int) else self._ids.of(part)
        return ids, self._mask.reveal("".join(IMAGE_TOKENS).join(pieces[::2]))

    def _encode_text(self, masked: str) -> list[int]:
        return self._tokenizer.encode(self._mask.reveal(masked), add_special=False, parse_special=False)
