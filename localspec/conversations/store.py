"""One file of JSON lines for each conversation. It only grows, so a kill can tear nothing but its last line.

{"version": 1}
{"setup": {...}}                  replaces the setup
{"question": {...}}               is unanswered until a reply follows
{"reply": {...}}                  answers that question
{"retry": {"reply": {...}}}       replaces the last reply
"""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs
from pydantic import TypeAdapter

from localspec.conversations.records import Conversation, Question, Reply, Setup, Turn
from localspec.errors import LocalspecError
from localspec.files.disk import write_error

VERSION = 1


@dataclass(frozen=True)
class Retry:
    reply: Reply


Record = Setup | Question | Reply | Retry


@dataclass(frozen=True)
class _Line:
    setup: Setup | None = None
    question: Question | None = None
    reply: Reply | None = None
    retry: Retry | None = None


_LINE = TypeAdapter(_Line)


def folder() -> Path:
    return platformdirs.user_data_path("localspec") / "conversations"


def saved_paths() -> list[Path]:
    """The most recently changed first."""
    changed = {}
    for path in folder().glob("*.jsonl"):
        with suppress(FileNotFoundError):  # another window deleted it
            changed[path] = path.stat().st_mtime_ns
    return sorted(changed, key=lambda path: (changed[path], path), reverse=True)


class Saved:
    """A conversation and its file, which is made at the first question."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.path: Path | None = None
        self._size = 0  # of the file, when this object last read or wrote it

    @classmethod
    def open(cls, path: Path) -> "Saved":
        try:
            content = path.read_bytes()
        except OSError as error:
            raise LocalspecError(f"Cannot read {path}: {error.strerror}.") from None
        saved = cls(Conversation())
        for record in _read(path, content):
            _apply(saved.conversation, record)
        # Counting whole lines only keeps anything from being added after a torn one.
        saved.path, saved._size = path, content.rfind(b"\n") + 1
        return saved

    def add(self, record: Record) -> None:
        """The conversation takes the record even if the disk does not.

        If the file is not as this object left it, because of another window or a failed write, the conversation
        goes on in a new file.
        """
        _apply(self.conversation, record)
        if self.conversation.questions and not self._append(_encode(record)):
            self.write_copy()

    def write_copy(self) -> None:
        conversation = self.conversation
        records: list[Record] = [conversation.setup]
        for turn in conversation.turns:
            records += [turn.question, turn.reply]
        records += [conversation.unanswered] if conversation.unanswered else []
        content = b"".join([b'{"version": %d}\n' % VERSION, *map(_encode, records)])
        path = folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        unfinished = path.with_suffix(".partial")
        self.path = None
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished.write_bytes(content)
            unfinished.rename(path)
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            raise write_error(path, error) from None
        self.path, self._size = path, len(content)

    def _append(self, line: bytes) -> bool:
        if self.path is None:
            return False
        try:
            with self.path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if file.seek(0, os.SEEK_END) != self._size:
                    return False
                file.write(line)
        except OSError:
            return False
        self._size += len(line)
        return True


def _apply(conversation: Conversation, record: Record) -> None:
    if isinstance(record, Setup):
        conversation.setup = record
    elif isinstance(record, Question):
        conversation.unanswered = record
    elif isinstance(record, Reply) and conversation.unanswered:
        conversation.turns.append(Turn(conversation.unanswered, record))
        conversation.unanswered = None
    elif isinstance(record, Retry) and conversation.turns:
        conversation.turns[-1] = replace(conversation.turns[-1], reply=record.reply)


def _encode(record: Record) -> bytes:
    line = json.dumps({type(record).__name__.lower(): record}, default=vars, ensure_ascii=False, separators=(",", ":"))
    return line.encode(errors="backslashreplace") + b"\n"  # which spells a lone surrogate as JSON does


def _read(path: Path, content: bytes) -> Iterator[Record]:
    header, *lines = content.split(b"\n")
    try:
        version = int(json.loads(header)["version"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise LocalspecError(f"{path} is not a saved conversation. Move it out of that folder.") from None
    if version > VERSION:
        raise LocalspecError(f"{path} has version {version}, and this localspec reads {VERSION}. Upgrade localspec.")
    for number, text in enumerate(lines, 2):
        try:
            line = _LINE.validate_python(json.loads(text)) if text.strip() else _Line()
        except (ValueError, RecursionError):
            if number == len(lines) + 1:
                return  # torn by a kill
            raise LocalspecError(f"Line {number} of {path} is damaged. Correct or remove that line.") from None
        yield from filter(None, (line.setup, line.question, line.reply, line.retry))
