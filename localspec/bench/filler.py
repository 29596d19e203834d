"""What fills a timed prefill, and the context before a prompt: localspec's own source.

It is real text, like an agent's context, so it reaches many experts and lookup finds no easy repeats in it.
It ends no message, where a hybrid's prefill would stop for a checkpoint.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from localspec.engine.engine import Engine
from localspec.engine.requests import Chat, Tokenize


def ids(engine: Engine, count: int) -> list[int]:
    files = (engine.answer(Tokenize(text, parse_special=False)).ids for text in itertools.cycle(_sources()))
    return list(itertools.islice(itertools.chain.from_iterable(files), count))


def after(text: str, chat: Chat) -> Chat:
    """The chat with the text as an earlier turn, which follows any system prompt."""
    start = int(chat.messages[0]["role"] in ("system", "developer"))
    turn = [{"role": "user", "content": text}, {"role": "assistant", "content": "I have read these files."}]
    return replace(chat, messages=[*chat.messages[:start], *turn, *chat.messages[start:]])


def _sources() -> Iterator[str]:
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        yield f"{path.relative_to(package)}:\n```python\n{path.read_text('utf-8')}```\n\n"
