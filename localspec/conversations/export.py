"""A conversation as Markdown, without control characters: it may well be shown in a terminal."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from markdown_it import MarkdownIt

from localspec.conversations.images import data_url
from localspec.conversations.printable import printable
from localspec.conversations.records import AttachedImage, Conversation, Question, Reply, Setup, Turn
from localspec.conversations.store import Continued, Record, Retry, records_of
from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output

_PARSER = MarkdownIt().disable("inline")
# The blocks of HTML that go on past a blank line, and what ends each.
_HTML_ENDS = {"<!--": "-->", "<?": "?>", "<![cdata[": "]]>", "<!": ">"} | {
    f"<{tag}": f"</{tag}>" for tag in ("script", "pre", "style", "textarea")
}
_OPENING = re.compile("|".join(map(re.escape, ["```", "~~~", *_HTML_ENDS])), re.IGNORECASE)


def as_markdown(conversation: Conversation) -> str:
    """With the chosen version of each reply. The images follow the text as data URLs, so it stays one file."""
    chosen = replace(conversation, turns=[Turn(turn.question, turn.reply) for turn in conversation.turns])
    images = {_label(image): image.data for image in conversation.images if image.data}
    definitions = "".join(f"\n[{label}]: {data_url(data)}\n" for label, data in images.items())
    return f"# {printable(conversation.title)}\n\n{records_as_markdown(records_of(chosen))}{definitions}"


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
            yield from ("## You", *map(_reference, record.images), _closed(record.content()))
        case Retry(reply) | Continued(reply):
            yield from _parts(reply)
        case Reply(answer, thinking):
            lines = ["*Thinking*", "", *printable(thinking).split("\n")] if thinking else []
            yield f"## Assistant ({_literal(record.model)})" if record.model else "## Assistant"
            yield from ("\n".join(f"> {line}".rstrip() for line in lines), _closed(answer), _figures(record))


def _reference(image: AttachedImage) -> str:
    return f"![{_literal(image.name)}][{_label(image)}]" if image.data else f"*Lost image: {_literal(image.name)}*"


def _label(image: AttachedImage) -> str:
    return f"image-{image.sha256[:12]}"


def _figures(reply: Reply) -> str:
    totals = reply.totals
    parts = [f"{_literal(name)} {rate.accepted:,}/{rate.drafted:,}" for name, rate in totals.by_drafter.items()]
    parts += [f"≈{totals.speed_up:.1f}× plain"] if totals.speed_up else []
    parts += [f"prompt {totals.prompt:,}, cached {totals.cached:,}"] if totals.prompt else []
    parts += [f"prefill {totals.prefill_per_second:,.0f} tok/s"] if totals.prefill_per_second else []
    parts += [f"first token {totals.first_token_seconds:.2f} s"] if totals.first_token_seconds else []
    return f"*{' · '.join([*reply.summary(), *parts])}*" if totals.tokens else ""


def _literal(name: str) -> str:
    return re.sub(r"[\\`*\[\]<&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable(name).split()))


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
