"""What the chat says of attachments and their tokens."""

from collections.abc import Sequence

from localspec.conversations.records import Attachment
from localspec.tui.wording import counted, counted_lines, printable

_MOST_LISTED = 8


def describe_file(file: Attachment) -> str:
    return f"+ {file.name}, {counted_lines(file.text)}" + (f", {counted(file.tokens, 'token')}" if file.tokens else "")


def describe_files(files: Sequence[Attachment]) -> str:
    """A line for each. Of many, only for the largest."""
    if len(files) <= _MOST_LISTED:
        return "\n".join(map(describe_file, files))
    largest = sorted(files, key=lambda file: -(file.tokens or len(file.text)))
    rest = largest[_MOST_LISTED - 1 :]
    return "\n".join([*map(describe_file, largest[: -len(rest)]), f"+ {len(rest):,} smaller files{_with_tokens(rest)}"])


def in_short(files: Sequence[Attachment]) -> str:
    return f"+ {printable(files[0].name) if len(files) == 1 else counted(len(files), 'file')}{_with_tokens(files)}"


def tokens_of(files: Sequence[Attachment]) -> int:
    return sum(file.tokens or 0 for file in files)


def blame(files: Sequence[Attachment], others: int, context: int) -> str | None:
    """Why the message does not fit, if it would without its attachments. `others` are the prompt's other tokens."""
    if not others < context <= others + (own := tokens_of(files)):
        return None
    largest = max(files, key=lambda file: file.tokens or 0)
    subject = (
        f"{largest.name} does not fit: it has"
        if len(files) == 1
        else f"The {len(files):,} attachments do not fit: they have"
    )
    worst = f" The largest is {largest.name}, with {largest.tokens:,}." * (len(files) > 1)
    cure = ", /trim the conversation" * (own < context)
    return (
        f"{subject} {counted(own, 'token')}, and {context - others:,} of the context's {context:,} are free.{worst}\n"
        f"/detach {'[NAME] ' * (len(files) > 1)}takes files off. Then attach less{cure}, or start with a larger -c."
    )


def _with_tokens(files: Sequence[Attachment]) -> str:
    return f", {counted(tokens_of(files), 'token')}" if all(file.tokens for file in files) else ""
