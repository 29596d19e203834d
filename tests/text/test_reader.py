"""Thinking and tool calls, read from a reply's bytes."""

import json
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from server.scripted import xml_call
from text.forms import FORMATS

from localspec.text.alignment import TokenAligner
from localspec.text.parts import Token, Tool
from localspec.text.reader import ReplyReader, joined
from localspec.text.thinking import Phase

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "note": {"type": ["string", "null"]},
    "code": {"enum": ["1", "true"]},
    "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
    "edit": {"$ref": "#/$defs/edit"},
    "label": {"$ref": "#/$defs/label"},
    "loop": {"$ref": "#/$defs/loop"},
    "anything": {},
}
DEFINITIONS = {
    "edit": {"type": "object"},
    "label": {"type": "string"},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "boolean"}]},
}
TOOLS = [Tool("write", "", {"type": "object", "properties": PROPERTIES, "$defs": DEFINITIONS})]
CALL = xml_call("write", text="a")
WHOLE_CALL = [("call", "write"), ("arguments", '{"text": "a"}'), ("call_end", "")]


def read(pieces, form="xml", phase=Phase.ANSWER, cut_off=False, stop=()):
    """The raw text, and the parts."""
    reader = ReplyReader(stop, phase, partial(FORMATS[form].parser, TOOLS) if form else None)
    results = [*map(reader.push, pieces), reader.finish(cut_off=cut_off)]
    parts = joined(part for _, parts in results for part in parts)
    return "".join(text for text, _ in results), [(part.kind, part.text) for part in parts]


def parts_of(text, *arguments, **options):
    whole = read([text.encode()], *arguments, **options)
    assert read([bytes([byte]) for byte in text.encode()], *arguments, **options) == whole
    return whole[1]


def arguments_of(text, form="xml"):
    name, arguments, end = parts_of(text, form)
    assert (name, end) == (("call", "write"), ("call_end", ""))
    return json.loads(arguments[1])


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=write>", "</function>", "</parameter>"),
    *("<parameter=text>", "<parameter=count>", "<tool_call>\n<function=write>\n<parameter=text>\n", CALL),
    *("\n</parameter>\n</function>\n</tool_call>", '<tool_call>\n{"name": "write", "arguments": {', "}}\n</tool_call>"),
    *('{"arguments": {}, "name": "write"}', '"', "\\", "{", "}", "<", "</", ">", "\n", " ", "7", "é😀", "END"),
    *(CALL.removeprefix("<tool_call>"), '{"name": "write", "arguments": {}}', "<function=other>"),
]


@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from([*(text.encode() for text in FRAGMENTS), b"\xf0\x9f"]), max_size=14),
    st.lists(st.integers(0, 200)),
    st.sampled_from(["xml", "json", None]),
    st.sampled_from([Phase.UNDECIDED, Phase.THINKING, Phase.ANSWER]),
    st.booleans(),
    st.sampled_from([(), ("END",)]),
)
def test_any_split_of_the_bytes_gives_the_whole_parse(fragments, cuts, form, phase, cut_off, stop):
    data = b"".join(fragments)
    whole = read([data], form, phase, cut_off, stop)
    split = [data[start:end] for start, end in pairwise(sorted([0, *cuts, len(data)]))]
    for pieces in (split, [bytes([byte]) for byte in data]):
        assert read(pieces, form, phase, cut_off, stop) == whole
    if not stop:
        assert whole[0] == data.decode(errors="replace")
    if form == "xml":
        for (_, arguments), (following, _) in pairwise(whole[1]):
            assert following != "call_end" or isinstance(json.loads(arguments), dict)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
FILE_TEXT = st.lists(st.sampled_from(["\n", " ", "</parameter>", "</tool_call>", "<tool_call>", '"', "\\", "}", "é"]))


@given(FILE_TEXT.map("".join), st.lists(JSON_VALUES, max_size=3), st.integers())
def test_a_call_as_the_template_writes_it_is_read_back(text, edits, count):
    arguments = {"text": text, "edits": edits, "count": count}
    assert arguments_of(xml_call("write", text=text, edits=json.dumps(edits), count=count)) == arguments
    call = json.dumps({"name": "write", "arguments": arguments}, ensure_ascii=False)
    assert arguments_of(f"<tool_call>\n{call}\n</tool_call>", "json") == arguments


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "  indented\n", "  indented\n"),
        ("text", "\n\nblank lines\n\n", "\n\nblank lines\n\n"),
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "", ""),
        ("text", "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ("text", "</parameter>\n</function>\nb", "</parameter>\n</function>\nb"),
        ("count", "10", 10),
        ("count", " 007 ", 7),
        ("count", "10.0", 10),
        ("count", "ten", "ten"),
        ("count", "true", "true"),
        ("ratio", "1e3", 1000.0),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "1", "1"),
        ("maybe", "", None),
        ("maybe", "None", None),
        ("note", "null", None),
        ("note", "None", "None"),
        ("note", "10", "10"),
        ("code", "1", "1"),
        ("edits", '[{"old": "a", "new": "</parameter>"}]', [{"old": "a", "new": "</parameter>"}]),
        ("edits", "[{'all': True}]", [{"all": True}]),
        ("edits", "", []),
        ("edit", '{"a": 1}', {"a": 1}),
        ("label", "12", "12"),
        ("loop", "false", False),
        ("anything", "[1]", [1]),
        ("undeclared", "12", "12"),
    ],
)
def test_a_parameter_is_typed_by_the_schema(key, written, value):
    assert json.dumps(arguments_of(xml_call("write", **{key: written}))) == json.dumps({key: value})


def test_an_empty_tag_that_has_no_value_of_its_type_is_left_out():
    call = CALL.replace("<parameter=text>", "<parameter=count></parameter><parameter=text>")
    assert arguments_of(call) == {"text": "a"}


def test_a_string_streams_before_its_end():
    parser = FORMATS["xml"].parser(TOOLS)
    parts = parser.push("<tool_call>\n<function=write>\n<parameter=text>\nfirst line\nsecond")
    assert "".join(part.text for part in parts[1:]) == '{"text": "first line\\nsecond'


def test_parallel_calls_follow_their_content():
    assert parts_of(f"Two files.\n\n{CALL}\n{CALL}\n") == [("content", "Two files."), *WHOLE_CALL, *WHOLE_CALL]


@pytest.mark.parametrize("form", ["xml", "json"])
@pytest.mark.parametrize("text", ["Use <tool_call> tags. \n", "<tool_call>{not json}</tool_call>", "a <tool_call>\n"])
def test_what_is_no_call_stays_content(form, text):
    assert parts_of(text, form) == [("content", text)]


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"text": "a\\nb"}, "name": "write"}',
        '{"name": "write", "arguments": "{\\"text\\": \\"a\\\\nb\\"}"}',
        '{"name":"write","parameters":{"text":"a\nb"}}',
    ],
)
def test_other_spellings_of_a_json_call(body):
    assert arguments_of(f"<tool_call>{body}</tool_call>", "json") == {"text": "a\nb"}


def test_a_call_that_is_cut_anywhere_is_neither_ended_nor_valid():
    call = xml_call("write", text="half a file", count=12)
    for end in range(call.index("<parameter"), len(call)):
        kinds, texts = zip(*parts_of(call[:end], cut_off=True), strict=True)
        assert kinds == ("call", "arguments")
        with pytest.raises(json.JSONDecodeError):
            json.loads(texts[1])


def test_a_model_that_ends_its_reply_may_leave_out_closing_tags_but_not_part_of_a_value():
    assert parts_of(CALL.removesuffix("\n</tool_call>")) == WHOLE_CALL
    assert parts_of(CALL.partition("\n</parameter>")[0]) == [("call", "write"), ("arguments", '{"text": "a')]


JSON_CALL = '<tool_call>\n{"name": "write", "arguments": {"text": "a"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("form", "call"),
    [("xml", CALL), ("json", JSON_CALL), ("json", '{"arguments": {"text": "a"}, "name": "write"}</tool_call>')],
)
def test_a_whole_call_needs_no_opening_tag(form, call):
    untagged = call.removeprefix("<tool_call>")
    assert parts_of(f"So.\n{untagged}\n{untagged}\n{call}", form) == [("content", "So."), *WHOLE_CALL * 3]
    assert parts_of(f"So.\n{untagged}\n", form, Phase.THINKING) == [("thinking", "So."), *WHOLE_CALL]
    for text in (untagged.replace("write", "other"), untagged.replace("</tool_call>", "```"), untagged[:-16]):
        assert parts_of(text, form) == [("content", text)]


def test_prose_about_a_call_neither_becomes_one_nor_swallows_the_next():
    for prose in ("Use <function=write> for it.", "<function=write>\n<parameter=text>\nand so on."):
        assert parts_of(f"{prose}\n{CALL}") == [("content", prose), *WHOLE_CALL]
    answer = '{"name": "write", "arguments": {}}'
    assert parts_of(answer, "json") == [("content", answer)]
    assert FORMATS["json"].parser(TOOLS).push('{"name": "Ada')[0].text == "{"  # it is not held back


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*(text.encode() for text in FRAGMENTS), b"\xf0\x9f", b"\xed\xa0"]), max_size=10),
    st.lists(st.integers(0, 120)),
    st.sampled_from(["xml", "json", None]),
    st.sampled_from([Phase.UNDECIDED, Phase.THINKING, Phase.ANSWER]),
)
@example([b"\xed\xa0", b"<think>"], [2, 3], "xml", Phase.UNDECIDED)
def test_the_tokens_of_each_piece_of_content_spell_it(fragments, cuts, form, phase):
    data, aligner, parts = b"".join(fragments), TokenAligner(), []
    pieces = [data[start:end] for start, end in pairwise(sorted([0, *cuts, len(data)]))]
    reader = ReplyReader(["END"], phase, partial(FORMATS[form].parser, TOOLS) if form else None)
    for index, piece in enumerate(pieces):
        aligner.add(Token(index, piece, 0.0, "answer", ()))
        parts += aligner.align(reader.push(piece)[1], final=False)
    parts += aligner.align(reader.finish(cut_off=False)[1], final=True)
    assert [(part.kind, part.text) for part in joined(parts)] == read(pieces, form, phase, stop=["END"])[1]
    for part in parts:
        spelled = b"".join(token.piece for token in part.tokens).decode(errors="replace")
        assert spelled == (part.text if part.kind == "content" else "")
        assert all(token.piece in pieces[token.id] for token in part.tokens)
    tokens = [token.id for part in parts for token in part.tokens]
    assert len(set(tokens)) >= len(tokens) - sum(part.kind == "call" for part in parts)  # one may span a whole call


def test_thinking_is_split_from_the_answer():
    expected = [("thinking", "One.\n\nTwo."), ("content", "  Three. </think>")]
    assert parts_of("One.\n\nTwo.\n</think>\n\n  Three. </think>", None, Phase.THINKING) == expected
    assert parts_of("<think>\nOne.\n\nTwo.\n</think>\n\n  Three. </think>", None, Phase.UNDECIDED) == expected
    assert parts_of("\nNo <think> here", None, Phase.UNDECIDED) == [("content", "\nNo <think> here")]


def test_a_whole_call_in_thinking_that_never_closes_is_a_call():
    assert parts_of(f"So.\n{CALL}\n{CALL}\n", "xml", Phase.THINKING) == [("thinking", "So."), *WHOLE_CALL * 2]


@pytest.mark.parametrize(
    ("ending", "cut_off"), [("\n</think>", False), (" would do.", False), ("", True), ("\n<tool_call>", False)]
)
def test_a_thought_that_quotes_a_call_is_no_call(ending, cut_off):
    thought = f"Perhaps {CALL}{ending}"
    expected = [("thinking", thought.removesuffix("\n</think>"))]
    assert parts_of(thought, "xml", Phase.THINKING, cut_off) == expected


def test_stop_strings_apply_to_the_answer_alone():
    parts = parts_of("a\nb\n</think>\n\nc\nd", None, Phase.THINKING, stop=["\n"])
    assert parts == [("thinking", "a\nb"), ("content", "c")]


def test_bytes_that_are_said_not_to_turn_a_reply_never_do():
    """Random replies of tags, calls and broken characters, cut at random into rounds of several tokens."""
    json_call = '{"name": "write", "arguments": {"count": "a"]}'
    words = [
        CALL,
        xml_call("write", count="a"),
        CALL.removeprefix("<tool_call>"),
        json_call,
        json_call.replace("]", "}"),
    ]
    words += ["<tool_call>", "<think>", "</think>", "</think>", "\n", " so ", "END", "EN", ">E", "é", "!", "{"]
    fragments, seen = [*(word.encode() for word in words), b"\xc3", b"\xed\xa0"], Counter()
    for seed in range(600):
        rng = random.Random(seed)
        tools = [replace(TOOLS[0], strict=rng.random() < 0.4)]
        parser = partial(FORMATS[rng.choice(["xml", "json"])].parser, tools)
        stop = rng.sample(["END", "é!", "\ufffd!", "}E", ">EN\n"], rng.randrange(3))
        reader = ReplyReader(stop, rng.choice(list(Phase)), parser, one_call=rng.random() < 0.5)
        rest = b"".join(rng.choices(fragments, k=12))
        while rest and not reader.is_over:
            pieces, rest = rest[: (length := rng.randrange(1, 12))], rest[length:]
            said, thinking, turned = reader.may_turn(pieces), reader.thinking.phase == Phase.THINKING, False
            for start in range(0, len(pieces), 2):
                reader.push(pieces[start : start + 2])
                turned |= reader.is_over or thinking != (reader.thinking.phase == Phase.THINKING)
            assert said or not turned, seed
            seen[said] += 1
        seen["stop" if reader.stop_string else "violation" if reader.violation else "call" * reader.is_over] += 1
    assert min(seen[end] for end in ("stop", "violation", "call")) > 15 and seen[False] > 3 * seen[True]
