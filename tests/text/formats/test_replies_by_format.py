"""What the model of each format writes, through the reader, the forced tokens and the grammar."""

import json
from dataclasses import replace

import pytest
from text.formats.player import NAMES, player_of
from text.forms import call_text

from localspec.text.parts import Tool

TOOL = Tool("read", "", {"properties": {"path": {"type": "string"}, "n": {"type": "integer"}}, "required": ["path"]})
STRICT = replace(TOOL, strict=True)
ARGUMENTS = {"path": 'a "b"}\n', "n": 2}
CALLED = [("call", "read"), ("arguments", json.dumps(ARGUMENTS)), ("call_end", "")]
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
# The opening of the thinking, its end, and the header of an answer.
MARKUP = {
    "harmony": ("<|channel|>analysis<|message|>", NEXT, FINAL),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
}
THOUGHT = ("thinking", "Hm.")
EACH = pytest.mark.parametrize("name", NAMES)
THINKERS = pytest.mark.parametrize("name", MARKUP)


def parts_of(name, script, **options):
    played = player_of(name).play(script, **{"effort": "high"} | options)
    return played and played[1]


def after_thought(name, text):
    """Under a grammar, the prompt opens the thinking."""
    return f"Hm.{MARKUP[name][1]}{text}" if name in MARKUP else text


def thought_of(name):
    return [THOUGHT] * (name in MARKUP)


def header(name):
    return FINAL * (name == "harmony")


@THINKERS
def test_thinking_is_split_from_the_answer(name):
    script = "{}Hm.{}{}Yes.".format(*MARKUP[name])
    assert player_of(name).play(script, effort="high") == (script, [THOUGHT, ("content", "Yes.")])
    assert parts_of(name, f"{header(name)}Yes.") == [("content", "Yes.")]


@THINKERS
def test_the_budget_closes_the_thinking(name):
    opening, closing, _ = MARKUP[name]
    text, parts = player_of(name).play(opening + "q" * 20, effort="high", thinking_budget=12)
    assert 0 < len(parts[0][1]) < 12 and text.startswith(opening + parts[0][1] + closing)


@THINKERS
def test_thinking_that_is_off_is_closed_as_it_opens(name):
    script = f"{MARKUP[name][0]}{header(name)}Yes."
    assert parts_of(name, script, effort="none") == [("content", "Yes.")]


@THINKERS
def test_a_reply_does_not_end_inside_its_thinking(name):
    text, parts = player_of(name).play(f"{MARKUP[name][0]}Hm.", effort="high")
    assert parts == [THOUGHT] and text.endswith(MARKUP[name][1])


@THINKERS
def test_a_begun_thought_or_answer_is_continued(name):
    opening, closing, answer = MARKUP[name]
    assert player_of(name).render(thinking_start="So").text.endswith(f"{opening}So")
    assert parts_of(name, f" far{closing}{answer}Yes.", thinking_start="So") == [
        ("thinking", " far"),
        ("content", "Yes."),
    ]
    assert player_of(name).render(answer_start="<think>So</think>Y").text.endswith(f"{opening}So{closing}{answer}Y")
    assert parts_of(name, "2]", answer_start="[1, ", schema={"type": "array"}) == [("content", "2]")]


@EACH
def test_stop_strings_see_only_the_answer(name):
    script = MARKUP.get(name, [""])[0] + after_thought(name, f"{header(name)}Yes. No")
    assert parts_of(name, script, stop=["assistant", "final", "<", "[", "."]) == [*thought_of(name), ("content", "Yes")]


@EACH
@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"tools": [STRICT]}])
def test_a_bound_call_obeys_its_schema(name, options):
    def called(tool, arguments):
        return parts_of(name, after_thought(name, call_text(name, tool, arguments)), **{"tools": [TOOL]} | options)

    assert called("read", ARGUMENTS) == [*thought_of(name), *CALLED]
    assert not any([called("read", {"n": 2}), called("read", {"path": 2}), called("other", ARGUMENTS)])


@EACH
def test_the_tool_choice_decides_between_text_and_calls(name):
    text, call = after_thought(name, f"{header(name)}Yes."), after_thought(name, call_text(name, "read", ARGUMENTS))
    allowed = {
        choice: [bool(parts_of(name, script, tools=[STRICT], tool_choice=choice)) for script in (text, call)]
        for choice in ("auto", "none", "required")
    }
    assert allowed == {"auto": [True, True], "none": [True, False], "required": [False, True]}


@EACH
@pytest.mark.parametrize("tool", [TOOL, STRICT])
def test_text_may_come_before_a_call(name, tool):
    text = f"<|channel|>commentary<|message|>Wait.{NEXT}" if name == "harmony" else "Wait.\n"
    script = text + call_text(name, "read", ARGUMENTS)
    assert parts_of(name, script, tools=[tool], effort="none") == [("content", "Wait."), *CALLED]


@EACH
def test_parallel_calls(name):
    call = call_text(name, "read", ARGUMENTS)
    twice = (call + NEXT * (name == "harmony") + call).replace("]<|tool_call|>[", ", ")
    options = {"tools": [TOOL], "effort": "none"}
    assert parts_of(name, twice, **options) == CALLED * 2
    assert parts_of(name, twice, parallel_calls=False, **options) == CALLED
    assert parts_of(name, twice, tool_choice="required", **options) == (None if name == "harmony" else CALLED * 2)


@EACH
@pytest.mark.parametrize("effort", ["none", "high"])
@pytest.mark.parametrize("bound", [{"schema": {"type": "array"}}, {"grammar": 'root ::= "[" root? "1]"'}])
def test_a_schema_or_a_grammar_binds_the_answer_alone(name, effort, bound):
    def answered(text):
        script = header(name) + text
        return parts_of(name, after_thought(name, script) if effort == "high" else script, effort=effort, **bound)

    assert answered("[1]") == [*thought_of(name) * (effort == "high"), ("content", "[1]")]
    assert answered("Yes.") is None


@pytest.mark.parametrize("name", ["harmony", "gemma4"])
def test_markup_is_text_within_arguments_and_within_a_bound_answer(name):
    markup = "".join(MARKUP[name]).replace("\n", "")
    _, arguments, _ = parts_of(name, call_text(name, "read", {"path": markup}), tools=[TOOL])
    assert json.loads(arguments[1]) == {"path": markup}
    assert parts_of(name, f'{header(name)}"{markup}"', schema={}, effort="none") == [("content", f'"{markup}"')]


@pytest.mark.parametrize("name", ["gemma4", "mistral"])
def test_a_call_that_ends_the_thinking_counts(name):
    script = f"{MARKUP[name][0]}Hm.{call_text(name, 'read', ARGUMENTS)}"
    assert parts_of(name, script, tools=[TOOL]) == [THOUGHT, *CALLED]


@pytest.mark.parametrize(
    ("name", "head", "tail", "is_usual"),
    [
        ("harmony", " to=functions.read<|channel|>commentary json<|message|>", "", True),
        ("harmony", "<|channel|>commentary to=functions.read<|message|>", "", True),
        ("harmony", "<|channel|>analysis to=functions.read code<|message|>\n", "<|end|>", False),
        ("mistral", "[TOOL_CALLS]read[CALL_ID]a1B2c3D4e[ARGS]", "", True),
        ("mistral", "[TOOL_CALLS] read", "", False),
        ("granite", '<tool_call>[\n  {"name": "read", "arguments": ', "}\n]", False),
        ("granite", '<|tool_call|>{"name": "read", "arguments": ', "}", False),
    ],
)
def test_other_spellings_of_a_call(name, head, tail, is_usual):
    script, options = head + json.dumps(ARGUMENTS) + tail, {"tools": [TOOL], "effort": "none"}
    assert parts_of(name, script, **options) == CALLED
    assert parts_of(name, script, tool_choice="required", **options) == (CALLED if is_usual else None)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        (
            '{a:[1,-2.5e3,true,None,[],{b:<|"|>}]\\<|"|>}],c:{}}',
            {"a": [1, -2500, True, None, [], {"b": "}]\\"}], "c": {}},
        ),
        ('{ <|"|>a:b<|"|> : null , c d:word, }', {"a:b": None, "c d": "word"}),
        ('{"a": "b,\\"c}"}', {"a": 'b,"c}'}),
        ("{a:{b:[NaN", {"a": {"b": ["NaN"]}}),
    ],
)
def test_gemma_s_arguments_become_json(written, arguments):
    _, read, end = parts_of("gemma4", f"<|tool_call>call:read{written}<tool_call|>", tools=[TOOL])
    assert (json.loads(read[1]), end) == (arguments, ("call_end", ""))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("harmony", "<|channel|>analysis to=python code<|message|>print(1)"),
        ("gemma4", "Use <|tool_call> for it {}"),
        ("mistral", "[TOOL_CALLS] starts one {}"),
        ("mistral", '[TOOL_CALLS][{"name": "read"}]'),
        ("granite", "<|tool_call|>[1]"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert parts_of(name, text, tools=[TOOL]) == [("content", text)]


def test_gemma_s_later_thoughts_and_stray_tags_are_no_content():
    assert parts_of("gemma4", "Yes.<|channel>thought\nHm.<channel|> No.<channel|>") == [
        ("content", "Yes."),
        THOUGHT,
        ("content", " No."),
    ]


def test_harmony_s_analysis_may_take_several_messages():
    analysis = MARKUP["harmony"][0]
    script = f"{analysis}One <|end|>.{NEXT}<|channel|>commentary to=assistant{analysis}Two.{NEXT}{FINAL}Yes.<|end|>"
    assert parts_of("harmony", script) == [("thinking", "One <|end|>.\n\nTwo."), ("content", "Yes.")]


def test_harmony_gets_the_final_channel_if_it_will_not_stop_thinking():
    analysis = MARKUP["harmony"][0]
    text, parts = player_of("harmony").play(f"{analysis}{analysis}Yes.", thinking_budget=0)
    assert (text, parts) == (f"{analysis}{NEXT}{analysis}{NEXT}{FINAL}Yes.", [("content", "Yes.")])
    assert player_of("harmony").play(f"{analysis}Hm.<|end|>") == (f"{analysis}Hm.{NEXT}", [THOUGHT])
