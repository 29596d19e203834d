"""The prompts that a benchmark sends, by category."""

import json
import random
from pathlib import Path

from localspec.errors import LocalspecError

PACKAGED = Path(__file__).with_name("prompts.json")
_SHAPE = 'Write it as {"category": ["prompt", ...], ...} or as ["prompt", ...].'
_WORDS = "the file holds a list of rivers and their lengths, so that each one can be found by name again".split()  # noqa: SIM905

Prompts = dict[str, list[str]]


def read_prompts(path: Path = PACKAGED) -> Prompts:
    """Every category of the result has a name and at least one prompt."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        table: dict[str, object] = {}
        for key, value in pairs:
            if key in table:
                raise LocalspecError(f"{path}: the category {key!r} appears twice. Merge the two lists.")
            table[key] = value
        return table

    try:
        # Given bytes, json detects UTF-16, UTF-32 and byte-order marks. A raw line break in a prompt is harmless.
        document = json.loads(path.read_bytes(), object_pairs_hook=without_repeats, strict=False)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LocalspecError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise LocalspecError(f"{path}, line {error.lineno}: not JSON ({error.msg}).\n{_SHAPE}") from None
    except (RecursionError, ValueError):
        raise LocalspecError(f"{path} is not a list of prompts.\n{_SHAPE}") from None

    if isinstance(document, list):
        document = {"prompts": document}
    if not isinstance(document, dict) or not document:
        raise LocalspecError(f"{path} holds no prompts.\n{_SHAPE}")
    prompts: Prompts = {}
    for category, entry in document.items():
        texts = [entry] if isinstance(entry, str) else entry
        if not _is_text(category) or not isinstance(texts, list) or not texts:
            raise LocalspecError(f"{path}: the category {category!r} needs a name and a list of prompts.\n{_SHAPE}")
        for number, text in enumerate(texts, start=1):
            if not _is_text(text):
                raise LocalspecError(f"{path}: entry {number} of {category!r} is empty or not text.\n{_SHAPE}")
        prompts[category] = texts
    return prompts


def filler(generator: random.Random, words: int) -> str:
    """Text whose length alone matters. Each word takes at least one token."""
    return " ".join(generator.choices(_WORDS, k=words))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not any("\ud800" <= char <= "\udfff" for char in value)
