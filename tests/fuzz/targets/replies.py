"""A reply's thinking, tool calls and stop strings. However its bytes are cut, they read as they do whole."""

import json
import random
import re
from contextlib import contextmanager
from functools import partial

from server.scripted import xml_call
from text.forms import FORMATS, call_text

from localspec.text.parts import Tool
from localspec.text.reader import ReplyReader, joined
from localspec.text.thinking import Phase

_TYPES = {"text": "string", "count": "integer", "ratio": "number", "list": "array", "either": ["string", "object"]}
_TOOLS = [Tool("write", "", {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}})]
# A byte that UTF-8 never uses stands for a whole tag, which chance would hardly spell.
_TAGS = {
    "xml": "<think>;</think>;<tool_call>;</tool_call>;<function=write>;</function>;<parameter=text>;"
    "<parameter=list>;</parameter>",
    "json": '<think>;</think>;<tool_call>;</tool_call>;{"name": "write", "arguments": {',
    "harmony": "<|channel|>;<|message|>;<|end|>;<|end|><|start|>assistant;<|channel|>analysis<|message|>;"
    "<|channel|>final<|message|>; to=functions.write;<|message|>{",
    "gemma4": '<|channel>thought;<channel|>;<|tool_call>;<|tool_call>call:write{;<tool_call|>;<|"|>;text:;list:[',
    "mistral": "[THINK];[/THINK];[TOOL_CALLS];[TOOL_CALLS]write[ARGS]{;[CALL_ID];[ARGS]",
    "granite": '<|tool_call|>;<tool_call>;<|tool_call|>[;{"name": "write", "arguments": {;}}, ;}}]',
}
_PHASES = (Phase.UNDECIDED, Phase.THINKING, Phase.ANSWER)
_SHORTHAND = re.compile(b"[\xf5-\xfe]")


def seeds():
    xml = xml_call("write", text="a</parameter>é", count="007", ratio="1e3", list="[{'a': True}]", either='{"a": 1}')
    json_calls = '<tool_call>\n{"name": "write", "arguments": {"text": "}\\""}}\n</tool_call>\n<tool_call>'
    json_calls += '{"arguments": "{\\"a\\": 1}", "name": "write"}</tool_call>'
    calls = {name: call_text(name, "write", {"text": '}é"', "list": [1, {"a": None}]}) for name in FORMATS}
    following = "<|end|><|start|>assistant"
    texts = [
        ("xml", f"<think>\nHm.\n</think>\n\nSo:\n{xml}\n{xml} END"),
        ("xml", f"Hm {xml}\n"),
        ("json", json_calls),
        ("harmony", f"<|channel|>analysis<|message|>Hm.{following}<|message|>So EN{following}{calls['harmony']}"),
        ("gemma4", f"<|channel>thought\nHm.\n<channel|>So:{calls['gemma4'] * 2}<channel|> END"),
        ("mistral", f"[THINK]Hm.[/THINK]So:{calls['mistral'] * 2}"),
        ("granite", f"So: {calls['granite']} END"),
    ]
    kinds = [*FORMATS]
    return [bytes([kinds.index(name), each]) + text.encode() for name, text in texts for each in (0, 1, 2, 4, 8)]


def _read(name, pieces, settings):
    form, stop = FORMATS[name], ["END", "\n\n\n"] if settings & 4 else []
    phase = _PHASES[(settings & 3) % 3]
    reader = ReplyReader(stop, phase, partial(form.parser, _TOOLS), new_splitter=form.new_splitter)
    results = [*map(reader.push, pieces), reader.finish(cut_off=bool(settings & 8))]
    return "".join(text for text, _ in results), joined(part for _, parts in results for part in parts)


@contextmanager
def target(folder):
    def run(data):
        name, settings = [*FORMATS][int.from_bytes(data[:1]) % len(FORMATS)], int.from_bytes(data[1:2])
        tags = _TAGS[name].encode().split(b";")
        reply = _SHORTHAND.sub(lambda byte: tags[(byte[0][0] - 0xF5) % len(tags)], data[2:])
        text, parts = _read(name, [reply], settings)
        assert settings & 4 or text == reply.decode(errors="replace")
        rng, pieces = random.Random(data), []
        while reply:
            size = rng.choice([1, 1, 2, 5, 30])
            pieces.append(reply[:size])
            reply = reply[size:]
        assert _read(name, pieces, settings) == (text, parts)
        kinds = "".join({"call": "(", "arguments": "a", "call_end": ")"}.get(part.kind, ".") for part in parts)
        assert re.fullmatch(r"(\.|\(a\))*(\(a)?", kinds), kinds
        for part, following in zip(parts, kinds[1:], strict=False):
            if following == ")" and name in ("xml", "gemma4"):  # JSON calls pass on what the model wrote
                assert isinstance(json.loads(part.text.encode()), dict)

    yield run
