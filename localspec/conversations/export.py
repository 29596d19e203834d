"""A conversation as Markdown."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

from localspec.conversations.records import Conversation
from localspec.errors import LocalspecError
from localspec.files.disk import write_error


def as_markdown(conversation: Conversation) -> str:
    parts = [f"# {conversation.title}"]
    if conversation.setup.system:
        parts += ["## System", _closed(conversation.setup.system)]
    for turn in conversation.turns:
        parts += ["## You", _closed(turn.question.content()), "## Assistant"]
        if turn.reply.thinking:
            parts.append(
                "\n".join(f"> {line}".rstrip() for line in ["*Thinking*", "", *turn.reply.thinking.split("\n")])
            )
        parts.append(_closed(turn.reply.answer))
    if conversation.unanswered:
        parts += ["## You", conversation.unanswered.content()]
    return "\n\n".join(filter(None, parts)) + "\n"


def export(conversation: Conversation, path: Path) -> Path:
    """Never replaces a file. In a folder, the file is named for the title."""
    if path.is_dir():
        stem = "-".join(re.findall(r"\w+", conversation.title.lower()))[:48].rstrip("-") or "conversation"
        folder, path, number = path, path / f"{stem}.md", 1
        while path.exists():
            number += 1
            path = folder / f"{stem}-{number}.md"
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(as_markdown(conversation))
    except FileExistsError:
        raise LocalspecError(f"{path} exists. Choose another name.") from None
    except OSError as error:
        raise write_error(path, error) from None
    return path.absolute()


def _closed(text: str) -> str:
    """A reply that was cut off inside a code block would turn the rest of the file into code."""
    text = text.rstrip()
    last = MarkdownIt().parse(f"{text}\n\nend")[-1]
    return f"{text}\n{last.markup}" if last.type == "fence" else text
