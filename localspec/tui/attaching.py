"""What the chat sends and says of attachments and their tokens."""

from collections.abc import Sequence

from localspec.conversations.records import Attached, AttachedImage, Attachment
from localspec.engine.requests import Image
from localspec.errors import LocalspecError
from localspec.tui.wording import counted, counted_lines, describe_size, printable

_MOST_LISTED = 8


def image_part(image: AttachedImage, is_new: bool) -> Image:
    return Image(image.data, is_new, image.name)


def require_intact(files: Sequence[Attached]) -> None:
    for file in files:
        if isinstance(file, AttachedImage) and not file.data:
            raise LocalspecError(f"The saved copy of {file.name} is lost. /attach it again, or /detach it.")


def describe_file(file: Attached) -> str:
    if isinstance(file, Attachment):
        return f"+ {file.name}, {counted_lines(file.text)}{_with_tokens([file])}"
    size = f"{describe_size(max(len(file.data), 1000))}{_with_tokens([file])}" if file.data else "lost"
    return f"+ {file.name}, image, {file.width}×{file.height}, {size}"


def describe_files(files: Sequence[Attached]) -> str:
    """A line for each. Of many, only for the largest."""
    if len(files) <= _MOST_LISTED:
        return "\n".join(map(describe_file, files))
    largest = sorted(
        files, key=lambda file: -(file.tokens or len(file.text if isinstance(file, Attachment) else file.data))
    )
    rest = largest[_MOST_LISTED - 1 :]
    return "\n".join([*map(describe_file, largest[: -len(rest)]), f"+ {len(rest):,} smaller files{_with_tokens(rest)}"])


def in_short(files: Sequence[Attached]) -> str:
    return f"+ {printable(files[0].name) if len(files) == 1 else counted(len(files), 'file')}{_with_tokens(files)}"


def tokens_of(files: Sequence[Attached]) -> int:
    return sum(file.tokens or 0 for file in files)


def blame(files: Sequence[Attached], others: int, context: int) -> str | None:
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


def _with_tokens(files: Sequence[Attached]) -> str:
    return f", {counted(tokens_of(files), 'token')}" if all(file.tokens for file in files) else ""
