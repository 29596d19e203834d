"""What the soak asks on each API, and the part of a reply that must be the same every time."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from localspec.bench.prompts import filler
from localspec.bench.server.process import ServerProcess

# Four pages. A long case starts with room for two, so two run together, and each then needs a third.
SMALL_CONTEXT = 1024
_LONG_PROMPT, _LONG_REPLY = 250, 300
_SHARED_STARTS = 3
_TOOL = {"name": "count", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
_LAST_FRAMES = re.compile(rb"\[DONE\]|event: (message_stop|response\.completed|response\.incomplete)")
# Where the APIs put what the model said. Ids, times and counts of cached tokens are free to differ.
_SAID = {"content", "text", "delta", "reasoning_content", "thinking", "arguments", "logprob", "finish_reason"}


@dataclass(frozen=True)
class Case:
    path: str
    body: str  # JSON

    @classmethod
    def of(cls, path: str, body: Mapping[str, object]) -> Self:
        return cls(path, json.dumps(body))

    def with_fields(self, **fields: object) -> Self:
        return self.of(self.path, json.loads(self.body) | fields)


def short_case(generator: random.Random) -> Case:
    """Half of them begin with one of a few shared texts, as subagents' prompts do."""
    start = filler(random.Random(generator.randrange(_SHARED_STARTS)), 40) if generator.random() < 0.5 else ""
    text, cap = f"{start}\nCount from {generator.randrange(1000)}.", generator.randint(1, 12)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": cap}
    path, body = generator.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}, "logprobs": True}),
            ("/v1/chat/completions", chat | {"tools": [{"function": _TOOL}], "tool_choice": "required"}),
            ("/v1/chat/completions", chat | {"n": 2, "stream": False}),
            ("/v1/completions", {"prompt": text, "max_tokens": cap}),
            ("/v1/responses", {"input": text, "max_output_tokens": cap}),
            ("/v1/messages", chat),
        ]
    )
    return Case.of(path, _common_fields(generator) | body)


def long_case(server: ServerProcess, generator: random.Random) -> Case:
    ids = server.filler_ids(generator, _LONG_PROMPT)
    body = {"prompt": ids, "max_tokens": _LONG_REPLY, "ignore_eos": True}
    return Case.of("/v1/completions", _common_fields(generator) | body)


def _common_fields(generator: random.Random) -> dict[str, object]:
    return {"stream": generator.random() < 0.6, "temperature": 0.8, "seed": generator.randrange(1000)}


def is_whole(reply: bytes) -> bool:
    return reply.lstrip().startswith(b"{") or bool(_LAST_FRAMES.search(reply))


def answer_in(reply: bytes) -> str:
    """The same however a stream was cut into chunks."""
    frames = [reply] if reply.lstrip().startswith(b"{") else re.findall(rb"(?m)^data: (\{.*)$", reply)
    said: dict[str, str] = defaultdict(str)
    for frame in frames:
        for key, value in _leaves("", json.loads(frame)):
            if key in _SAID and value not in (None, ""):
                said[key] += str(value)
    return json.dumps(said, sort_keys=True)


def _leaves(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for pair in value.items():
            yield from _leaves(*pair)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(key, item)
    else:
        yield key, value
