"""A conversation as Markdown, without control characters: it may well be shown in a terminal."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from markdown_it import MarkdownIt

from localspec.conversations.printable import printable
from localspec.conversations.records import Conversation, Question, Reply, Setup
from localspec.conversations.store import Record, Retry, records_of
from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output

_PARSER = MarkdownIt().disable("inline")
# The blocks of HTML that go on past a blank line, and what ends each.
_HTML_ENDS = {"<!--": "-->", "<?": "?>", "<![cdata[": "]]>", "<!": ">"} | {
    f"<{tag}": f"</{tag}>" for tag in ("script", "pre", "style", "textarea")
}
_OPENING = re.compile("|".join(map(re.escape, ["```", "~~~", *_HTML_ENDS])), re.IGNORECASE)


def as_markdown(conversation: Conversation) -> str:
    return f"# {printable(conversation.title)}\n\n{records_as_markdown(records_of(conversation))}"


def records_as_markdown(records: Iterable[Record]) -> str:
    return "\n\n".join(part for record in records for part in _parts(record) if part) + "\n"


def export(conversation: Conversation, path: Path) -> Path:
    """Writes the whole file or none, and never replaces one. In a folder, the file is named for the title."""
    if path.is_dir():
        stem = "-".join(re.findall(r"\w+", conversation.title.lower()))[:48].rstrip("-") or "conversation"
        folder, path, number = path, path / f"{stem}.md", 1
        while os.path.lexists(path):
            number += 1
            path = folder / f"{stem}-{number}.md"
    elif not path.parent.is_dir():
        raise LocalspecError(f"There is no folder {path.parent}. Make it, or choose another.")
    content, claimed = as_markdown(conversation).encode(), False
    try:
        with atomic_output(path, 0) as temporary:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # so that the name is empty for no more than a moment
            try:
                path.touch(exist_ok=False)  # a rename alone would replace a file, and some disks have no hard links
            except FileExistsError:
                raise LocalspecError(f"{path} exists. Choose another name.") from None
            claimed = True
    except LocalspecError:
        with suppress(OSError):
            if claimed:
                path.unlink()
        raise
    return path.absolute()


def _parts(record: Record) -> Iterator[str]:
    match record:
        case Setup(system=str(system)) if system:
            yield from ("## System", _closed(system))
        case Question():
            yield from ("## You", _closed(record.content()))
        case Retry(reply):
            yield from _parts(reply)
        case Reply(answer, thinking):
            lines = ["*Thinking*", "", *printable(thinking).split("\n")] if thinking else []
            yield from ("## Assistant", "\n".join(f"> {line}".rstrip() for line in lines), _closed(answer))


def _closed(text: str) -> str:
    """A text that was cut off inside a code block or a comment would take in the rest of the file."""
    text = printable(text).rstrip()
    if not _OPENING.search(text):
        return text
    last = _PARSER.parse(f"{text}\n\nend")[-1]
    if last.type == "html_block":
        opening = last.content.lstrip().lower()
        return "\n".join([text, *[end for start, end in _HTML_ENDS.items() if opening.startswith(start)][:1]])
    return f"{text}\n{last.markup}" if last.type == "fence" else text
