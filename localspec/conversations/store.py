"""One file of JSON lines for each conversation. It only grows, so a kill or a full disk can tear only its last line.

{"version": 3}
{"setup": {...}}                  replaces the setup
{"question": {...}}               is unanswered until a reply follows
{"image": {...}}                  holds an image, once, after the first question that has it: see image_lines.py
{"reply": {...}}                  answers that question
{"retry": {"reply": {...}}}       adds a version of the last reply, and chooses it
{"chosen": {"index": 0}}          chooses another of those
{"continued": {"reply": {...}}}   replaces the chosen one with a longer one

Version 2 lacks images, and version 1 also the last two and some fields. The header is raised when a file is added to.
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

from localspec.conversations import image_lines
from localspec.conversations.image_lines import ImageData
from localspec.conversations.records import Conversation, Question, Reply, Setup, Turn
from localspec.conversations.totals import Count
from localspec.errors import LocalspecError
from localspec.files.disk import read_error, write_error
from localspec.hub.sources import is_gguf_name

VERSION = 3

_HEADER = b'{"version": %d}\n' % VERSION
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ABANDONED_SECONDS = 600  # since the last write to an unfinished copy


@dataclass(frozen=True)
class Retry:
    reply: Reply


@dataclass(frozen=True)
class Chosen:
    index: Count


@dataclass(frozen=True)
class Continued:
    reply: Reply


Record = Setup | Question | ImageData | Reply | Retry | Chosen | Continued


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


def read_without_images(path: Path) -> Conversation:
    """For listing and searching: the images' data is skipped unread."""
    return Saved.open(path, images=False).conversation


def delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_abandoned_copies()


class Saved:
    """A conversation and its file, which is made at the first question."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.path: Path | None = None
        self.notes: list[str] = []  # for the user; removed when shown
        self.failure: LocalspecError | None = None  # why the file lacks `unwritten`
        self.unwritten: list[Record] = []
        self._size = 0  # of the file's whole lines, when this object last read or wrote it
        self._images: set[str] = set()  # the hashes of those that are intact in the file, or in `unwritten`

    @classmethod
    def open(cls, path: Path, *, images: bool = True) -> "Saved":
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # a line that is being written is not torn
                lines, size = list(file if images else image_lines.skipping_images(file)), file.tell()
        except OSError as error:
            raise read_error(path, error) from None
        saved = cls(Conversation())
        lines += [b""] * (not lines or lines[-1].endswith(b"\n"))
        saved.path, saved._size = path, size - len(lines[-1])
        _check_header(path, lines.pop(0))
        records: list[Record] = []
        for number, line in enumerate(lines[:-1], 2):
            if (decoded := _decode(line)) is None and not image_lines.is_damaged_image(line, records):
                raise LocalspecError(f"Line {number} of {path} is damaged. Correct or remove that line.")
            records += decoded or []
        saved.unwritten = saved._last_records(lines[-1]) if lines else []
        records += saved.unwritten
        found = {each.sha256: each.data for each in records if isinstance(each, ImageData)}
        for record in records:
            _apply(saved.conversation, image_lines.filled(record, found) if isinstance(record, Question) else record)
        saved._images = set(found)
        if images and (lost := dict.fromkeys(each.name for each in saved.conversation.images if not each.data)):
            saved.notes.append(f"The saved copy of {', '.join(lost)} is damaged or missing, so the model gets a note.")
        return saved

    def add(self, record: Record) -> None:
        """The conversation takes the record even if the disk does not."""
        self.amend(record)
        if self.conversation.questions:
            self.flush()

    def amend(self, record: Record) -> None:
        """The file gets it with the next record."""
        _apply(self.conversation, record)
        if self.conversation.questions:
            self.unwritten += _with_images(record, self._images)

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
            _remove_abandoned_copies()
            unfinished.touch(0o600)
            unfinished.write_bytes(content)
            unfinished.rename(path)
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            raise write_error(folder(), error) from None
        self.path, self._size, self.unwritten = path, len(content), []
        self._images = {image.sha256 for image in self.conversation.images if image.data}

    def _last_records(self, line: bytes) -> list[Record]:
        """It has no line end, so the next write replaces it with what is read from it here."""
        if (records := _decode(line)) is None:
            records = _salvage(line)
            kept = "What could be read of it is kept, with all before it." if records else "All before it is kept."
            self.notes.append(f"The last entry of this conversation was cut short by a crash or a full disk. {kept}")
        return records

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
                    line = memoryview(_HEADER * (not self._size) + _encode(self.unwritten[0]))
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
    written: set[str] = set()
    records = (each for record in records_of(conversation) for each in _with_images(record, written))
    return b"".join([_HEADER, *map(_encode, records)])


def _with_images(record: Record, written: set[str]) -> Iterator[Record]:
    """A question comes first, so that a crash or a full disk spares its text. It adds to `written`."""
    yield record
    for image in record.images if isinstance(record, Question) else ():
        if image.data and image.sha256 not in written:
            written.add(image.sha256)
            yield ImageData(image.data)


def _remove_abandoned_copies() -> None:
    """A kill leaves one, which no listing shows."""
    for path in folder().glob("*.partial"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()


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
    if old := re.match(rb'\{\s*"version"\s*:\s*[12](?=\s*\})', os.pread(descriptor, 64, 0)):
        os.pwrite(descriptor, b"%d" % VERSION, old.end() - 1)


def _encode(record: Record) -> bytes:
    if isinstance(record, ImageData):
        return record.line()
    entry = {type(record).__name__.lower(): record}
    line = json.dumps(entry, default=_fields, ensure_ascii=False, separators=(",", ":"))
    return line.encode(errors="backslashreplace") + b"\n"  # which spells a lone surrogate as JSON does


def _fields(value: object) -> dict[str, object]:
    return {name: each for name, each in vars(value).items() if not isinstance(each, bytes)}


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
        value = json.loads(text) if text.strip() else {}
        if image := ImageData.of(value):
            return [image]
        line = _LINE.validate_python(value)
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
