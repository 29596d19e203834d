"""The prompts that a benchmark sends, by category."""

import json
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from localspec.conversations.store import read_without_images
from localspec.engine.requests import Chat
from localspec.errors import LocalspecError
from localspec.files.text import read_text

PACKAGED = Path(__file__).with_name("prompts.json")
LARGEST_MIB = 64

_UNNAMED, _CHATS = "prompts", "chats"  # a file's name or a chat's title would put a prompt's words in the report
_SHAPE = 'Write it as ["prompt", ...], as {"category": ["prompt", ...], ...}, or as JSON lines of {"messages": [...]}.'
_PROMPT_FIELDS = ("tools", "reasoning_effort", "chat_template_kwargs")  # that shape a prompt, beside its messages
_SPACE = re.compile(r"\s*")
_CODE = re.compile(r"^```|^(?:\t| {2}).*\S", re.MULTILINE)  # a fence, or an indented line
_WORDS = "the file holds a list of rivers and their lengths, so that each one can be found by name again".split()  # noqa: SIM905


@dataclass(frozen=True)
class Prompt:
    body: Mapping[str, Any]  # for the chat route
    chat: Chat  # the same for the engine

    @classmethod
    def of(cls, messages: list[dict[str, str]]) -> Self:
        return cls({"messages": messages}, Chat(messages))

    @classmethod
    def of_text(cls, text: object, place: str) -> Self:
        if not _is_text(text):
            raise LocalspecError(f"{place} is empty or not text.")
        return cls.of([{"role": "user", "content": str(text)}])


Prompts = dict[str, list[Prompt]]
Found = Iterator[tuple[str, Prompt]]  # each with its category


def read_prompts(paths: Iterable[Path] = (PACKAGED,)) -> Prompts:
    """Every category of the result has a name and at least one prompt."""
    return _by_category(each for path in paths for each in _in_file(path))


def gather(lists: list[Path], files: list[Path], texts: list[str], chats: list[Path]) -> Prompts:
    """From files of prompts, files that are one prompt each, prompts themselves, and saved conversations."""
    found = [each for path in lists for each in _in_file(path)]
    found += [(_UNNAMED, Prompt.of_text(read_text(path, LARGEST_MIB), str(path))) for path in files]
    found += [(_UNNAMED, Prompt.of_text(text, "The prompt of -p")) for text in texts]
    return _by_category([*found, *(each for path in chats for each in _in_conversation(path))])


def filler(generator: random.Random, words: int) -> str:
    """Text whose length alone matters. Each word takes at least one token."""
    return " ".join(generator.choices(_WORDS, k=words))


def _by_category(found: Iterable[tuple[str, Prompt]]) -> Prompts:
    prompts: Prompts = {}
    for category, prompt in found:
        prompts.setdefault(category, []).append(prompt)
    return prompts


def _in_file(path: Path) -> Found:
    text, suffix = read_text(path, LARGEST_MIB), path.suffix.lower()
    if suffix not in (".json", ".jsonl") and not text.lstrip().startswith(("[", "{")):
        return _in_lines(path, text)
    if re.match(r'\{"version": ?\d+\}\n', text):
        return _in_conversation(path)
    values = _json_values(path, text)
    if len(values) > 1 or (suffix == ".jsonl" and not isinstance(values[0][1], list)):
        return (_entry(value, _UNNAMED, f"{path}, line {line}") for line, value in values)
    return _in_document(path, values[0][1])


def _in_lines(path: Path, text: str) -> Found:
    if not text.strip():
        raise LocalspecError(f"{path} holds no prompts.")
    if _CODE.search(text) or _has_paragraphs(text):
        raise LocalspecError(
            f"{path} has paragraphs or code, but in plain text --prompts takes each line as a prompt.\n"
            "For one long prompt use -f FILE, and for several use JSON."
        )
    return ((_UNNAMED, Prompt.of_text(line.strip(), str(path))) for line in text.split("\n") if line.strip())


def _has_paragraphs(text: str) -> bool:
    """Two or more, of which one has several lines."""
    lengths = [len(list(lines)) for has_text, lines in groupby(text.split("\n"), _is_text) if has_text]
    return len(lengths) > 1 and max(lengths) > 1


def _in_conversation(path: Path) -> Found:
    """Its last message, with all that the model saw before it. A benchmark sends tokens, so each image is a note."""
    conversation = read_without_images(path)
    if not (questions := conversation.questions):
        raise LocalspecError(f"{path} holds no prompts.")
    yield _CHATS, Prompt.of(conversation.up_to(len(questions) - 1).messages(questions[-1]))


def _in_document(path: Path, document: object) -> Found:
    if _is_messages(document) or (isinstance(document, dict) and _is_messages(document.get("messages"))):
        document = [document]
    if isinstance(document, list) and document:
        document = {_UNNAMED: document}
    if not isinstance(document, dict) or not document:
        raise LocalspecError(f"{path} holds no prompts.\n{_SHAPE}")
    for category, listed in document.items():
        entries = [listed] if isinstance(listed, str) or _is_messages(listed) else listed
        if not _is_text(category) or not isinstance(entries, list) or not entries:
            raise LocalspecError(f"{path}: the category {category!r} needs a name and a list of prompts.\n{_SHAPE}")
        for number, entry in enumerate(entries, start=1):
            yield _entry(entry, category, f"{path}: entry {number} of {category!r}")


def _entry(entry: object, category: str, place: str) -> tuple[str, Prompt]:
    record = entry if isinstance(entry, dict) else {"messages" if isinstance(entry, list) else "prompt": entry}
    category = str(record["category"]) if _is_text(record.get("category")) else category
    if "messages" in record:
        return category, _request(record, place)
    if "prompt" not in record:
        raise LocalspecError(f'{place} has neither "prompt" nor "messages".\n{_SHAPE}')
    return category, Prompt.of_text(record["prompt"], place)


def _request(record: dict[str, Any], place: str) -> Prompt:
    """A recorded answer at its end is left out, since the model is to give one."""
    # These add to the peak memory that the benchmark reports, so only such prompts import them.
    from localspec.server.body import parse_body
    from localspec.server.errors import ApiError
    from localspec.server.protocols.chat import ChatCompletion

    messages = record["messages"]
    while _is_messages(messages) and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    body = {"messages": messages} | {name: record[name] for name in _PROMPT_FIELDS if name in record}
    try:
        return Prompt(body, parse_body(json.dumps(body).encode(), ChatCompletion).chat())
    except ApiError as error:
        raise LocalspecError(f"{place}: {error.message}") from None


def _json_values(path: Path, text: str) -> list[tuple[int, object]]:
    """One value or several, each with the number of its first line."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        table: dict[str, object] = {}
        for key, value in pairs:
            if key in table:
                raise LocalspecError(f"{path}: the key {key!r} appears twice. Merge the two.")
            table[key] = value
        return table

    # A raw line break in a prompt is harmless.
    decoder, values = json.JSONDecoder(object_pairs_hook=without_repeats, strict=False), list[tuple[int, object]]()
    line, start, end = 1, 0, 0
    try:
        while (space := _SPACE.match(text, end)) and (space.end() < len(text) or not values):
            line, start = line + text.count("\n", start, space.end()), space.end()
            value, end = decoder.raw_decode(text, start)
            values.append((line, value))
    except json.JSONDecodeError as error:
        raise LocalspecError(f"{path}, line {error.lineno}: not JSON ({error.msg}).\n{_SHAPE}") from None
    except (RecursionError, ValueError):
        raise LocalspecError(f"{path} is not a list of prompts.\n{_SHAPE}") from None
    return values


def _is_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not re.search("[\ud800-\udfff]", value)
