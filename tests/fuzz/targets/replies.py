"""A reply's thinking, tool calls and stop strings. However its bytes are cut, they read as they do whole."""

import json
import random
import re
from contextlib import contextmanager
from functools import partial

from server.scripted import xml_call

from localspec.text.parts import Tool
from localspec.text.reader import ReplyReader, joined
from localspec.text.thinking import Phase
from localspec.text.tool_calls.parser import CallParser

_TYPES = {"text": "string", "count": "integer", "ratio": "number", "list": "array", "either": ["string", "object"]}
_TOOLS = [Tool("write", "", {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}})]
# A byte that UTF-8 never uses stands for a whole tag, which chance would hardly spell.
_TAGS = [
    *(b"<think>", b"</think>", b"<tool_call>", b"</tool_call>", b"<function=write>", b"</function>"),
    *(b"<parameter=text>", b"<parameter=list>", b"</parameter>", b'{"name": "write", "arguments": {'),
]
_SHORTHAND = re.compile(b"[\xf5-\xfe]")


def seeds():
    xml = xml_call("write", text="a</parameter>é", count="007", ratio="1e3", list="[{'a': True}]", either='{"a": 1}')
    json_calls = '<tool_call>\n{"name": "write", "arguments": {"text": "}\\""}}\n</tool_call>\n<tool_call>'
    json_calls += '{"arguments": "{\\"a\\": 1}", "name": "write"}</tool_call>'
    texts = [f"<think>\nHm.\n</think>\n\nSo:\n{xml}\n{xml} END", f"Hm {xml}\n", json_calls]
    return [bytes([settings]) + text.encode() for text in texts for settings in (0, 1, 2, 3, 4, 8, 16)]


def _read(pieces, settings):
    form, phase = (
        ("xml", "json")[settings & 1],
        (Phase.UNDECIDED, Phase.THINKING, Phase.ANSWER)[(settings >> 1 & 3) % 3],
    )
    reader = ReplyReader(["END", "\n\n\n"] if settings & 8 else [], phase, partial(CallParser, form, _TOOLS))
    results = [*map(reader.push, pieces), reader.finish(cut_off=bool(settings & 16))]
    return "".join(text for text, _ in results), joined(part for _, parts in results for part in parts)


@contextmanager
def target(folder):
    def run(data):
        settings, reply = int.from_bytes(data[:1]), _SHORTHAND.sub(lambda byte: _TAGS[byte[0][0] - 0xF5], data[1:])
        text, parts = _read([reply], settings)
        rng, pieces = random.Random(data), []
        while reply:
            size = rng.choice([1, 1, 2, 5, 30])
            pieces.append(reply[:size])
            reply = reply[size:]
        assert _read(pieces, settings) == (text, parts)
        kinds = "".join({"call": "(", "arguments": "a", "call_end": ")"}.get(part.kind, ".") for part in parts)
        assert re.fullmatch(r"(\.|\(a\))*(\(a)?", kinds), kinds
        for part, following in zip(parts, kinds[1:], strict=False):
            if following == ")" and not settings & 1:  # JSON calls pass on what the model wrote
                assert isinstance(json.loads(part.text.encode()), dict)

    yield run
