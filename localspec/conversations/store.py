"""One file of JSON lines for each conversation. It only grows, so a kill or a full disk can tear only its last line.

{"version": 2}
{"setup": {...}}                  replaces the setup
{"question": {...}}               is unanswered until a reply follows
{"reply": {...}}                  answers that question
{"retry": {"reply": {...}}}       adds a version of the last reply, and chooses it
{"chosen": {"index": 0}}          chooses another of those
{"continued": {"reply": {...}}}   replaces the chosen one with a longer one

Version 1 lacks the last two, and some fields. Its header is raised when the file is next added to.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs
from pydantic import TypeAdapter
from pydantic_core import from_json

from localspec.conversations.records import Conversation, Question, Reply, Setup, Turn
from localspec.conversations.totals import Count
from localspec.errors import LocalspecError
from localspec.files.disk import read_error, write_error
from localspec.hub.sources import is_gguf_name

VERSION = 2

_HEADER = b'{"version": %d}\n' % VERSION
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Retry:
    reply: Reply


@dataclass(frozen=True)
class Chosen:
    index: Count


@dataclass(frozen=True)
class Continued:
    reply: Reply


Record = Setup | Question | Reply | Retry | Chosen | Continued


@dataclass(frozen=True)
class _Line:
    setup: Setup | None = None
    question: Question | None = None
    reply: Reply | None = None
    retry: Retry | None = None
    chosen: Chosen | None = None
    continued: Continued | None = None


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
        self.notes: list[str] = []  # for the user; removed when shown
        self.failure: LocalspecError | None = None  # why the file lacks `unwritten`
        self.unwritten: list[Record] = []
        self._size = 0  # of the file's whole lines, when this object last read or wrote it

    @classmethod
    def open(cls, path: Path) -> "Saved":
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # a line that is being written is not torn
                content = file.read()
        except OSError as error:
            raise read_error(path, error) from None
        saved = cls(Conversation())
        saved.path, saved._size = path, content.rfind(b"\n") + 1
        header, *lines = content.split(b"\n")
        _check_header(path, header)
        for number, line in enumerate(lines[:-1], 2):
            if (records := _decode(line)) is None:
                raise LocalspecError(f"Line {number} of {path} is damaged. Correct or remove that line.")
            for record in records:
                _apply(saved.conversation, record)
        if lines:
            saved._take_last_line(lines[-1])
        return saved

    def add(self, record: Record) -> None:
        """The conversation takes the record even if the disk does not."""
        self.amend(record)
        if self.conversation.questions:
            self.flush()

    def amend(self, record: Record) -> None:
        """The file gets it with the next record."""
        _apply(self.conversation, record)
        self.unwritten += [record] * bool(self.conversation.questions)

    def flush(self) -> None:
        """If the file cannot be appended to, as when another window has added to it, a new one is started."""
        try:
            if self.path is None:
                self.write_copy()
            elif cause := self._append(self.path):
                self.write_copy()
                self.notes.append(f"The saved conversation {cause}, so this one goes on as a copy.")
        except LocalspecError as error:
            self.failure = error
            raise
        self.failure = None

    def write_copy(self) -> None:
        content = as_file(self.conversation)
        path = folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        unfinished = path.with_suffix(".partial")
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished.write_bytes(content)
            unfinished.rename(path)
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            raise write_error(folder(), error) from None
        self.path, self._size, self.unwritten = path, len(content), []

    def _take_last_line(self, line: bytes) -> None:
        """It has no line end, so the next write replaces it with what is read from it here."""
        if (records := _decode(line)) is None:
            records = _salvage(line)
            kept = "What could be read of it is kept, with all before it." if records else "All before it is kept."
            self.notes.append(f"The last entry of this conversation was cut short by a crash or a full disk. {kept}")
        for record in records:
            _apply(self.conversation, record)
        self.unwritten = records

    def _append(self, path: Path) -> str | None:
        """Returns why the file can no longer be appended to, or None."""
        try:
            with path.open("r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # Under the lock, what follows the last line end was torn. Any other line end is another writer's.
                file.seek(max(self._size - 1, 0))
                if file.readall().rfind(b"\n") != (0 if self._size else -1):
                    return "was changed elsewhere"
                if self._size:
                    _raise_header(file.fileno())
                file.seek(self._size)
                while self.unwritten:
                    line = _HEADER * (not self._size) + _encode(self.unwritten[0])
                    while line:
                        line = line[file.write(line) :]
                    self._size = file.tell()
                    del self.unwritten[0]
                file.truncate()
        except FileNotFoundError:
            return "was deleted or moved"
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise write_error(path, error) from None
            return f"cannot be written ({error.strerror})"
        return None


def records_of(conversation: Conversation) -> Iterator[Record]:
    yield conversation.setup
    for turn in conversation.turns:
        first, *retries = turn.versions
        yield from (turn.question, first)
        yield from map(Retry, retries)
        if turn.later:
            yield Chosen(len(turn.earlier))
    if conversation.unanswered:
        yield conversation.unanswered


def as_file(conversation: Conversation) -> bytes:
    return b"".join([_HEADER, *map(_encode, records_of(conversation))])


def _apply(conversation: Conversation, record: Record) -> None:
    if isinstance(record, Setup):
        conversation.setup = record
    elif isinstance(record, Question):
        conversation.unanswered = record
    elif isinstance(record, Reply) and conversation.unanswered:
        conversation.turns.append(Turn(conversation.unanswered, _named(record, conversation.setup)))
        conversation.unanswered = None
    elif conversation.turns:
        turn = conversation.turns[-1]
        if isinstance(record, Retry):
            turn = Turn(turn.question, _named(record.reply, conversation.setup), turn.versions)
        elif isinstance(record, Continued):
            turn = replace(turn, reply=record.reply)
        elif isinstance(record, Chosen) and (index := record.index) < len(versions := turn.versions):
            turn = Turn(turn.question, versions[index], versions[:index], versions[index + 1 :])
        conversation.turns[-1] = turn


def _named(reply: Reply, setup: Setup) -> Reply:
    """Version 1 has the model in the setup alone, perhaps as a path."""
    name = Path(setup.model).stem if is_gguf_name(setup.model) else setup.model
    return reply if reply.model else replace(reply, model=name)


def _raise_header(descriptor: int) -> None:
    if old := re.match(rb'\{\s*"version"\s*:\s*1(?=\s*\})', os.pread(descriptor, 64, 0)):
        os.pwrite(descriptor, b"%d" % VERSION, old.end() - 1)


def _encode(record: Record) -> bytes:
    line = json.dumps({type(record).__name__.lower(): record}, default=vars, ensure_ascii=False, separators=(",", ":"))
    return line.encode(errors="backslashreplace") + b"\n"  # which spells a lone surrogate as JSON does


def _check_header(path: Path, header: bytes) -> None:
    try:
        version = int(json.loads(header)["version"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise LocalspecError(f"{path} is not a saved conversation. Move it out of that folder.") from None
    if version > VERSION:
        raise LocalspecError(f"{path} has version {version}, and this localspec reads {VERSION}. Upgrade localspec.")


def _decode(text: bytes) -> list[Record] | None:
    """None if it is damaged."""
    try:
        line = _LINE.validate_python(json.loads(text)) if text.strip() else _Line()
    except (ValueError, RecursionError):
        return None
    return [record for record in vars(line).values() if record]


def _salvage(text: bytes) -> list[Record]:
    """The text in a torn question or reply. Any other record would replace a whole one, so it is dropped."""
    with suppress(ValueError):
        whole_characters = text.rstrip(b"\0").decode(errors="ignore")
        # A backslash may have lost what it escapes.
        line = from_json(re.sub(r"(\\\\)|\\(u\w{0,3})?\Z", r"\1", whole_characters), allow_partial="trailing-strings")
        match line:
            case {"question": {"text": str(typed)}} if typed:
                return [Question(typed)]
            case {"reply": {"answer": str(answer), "thinking": str(thinking)}} if answer or thinking:
                return [Reply(answer, thinking, ending="error")]
            case {"reply": {"answer": str(answer)}} if answer:
                return [Reply(answer, ending="error")]
    return []
