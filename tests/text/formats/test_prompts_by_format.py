"""Conversations as clients send them, through each format's template."""

import re

import pytest
from server.synthetic import TEMPLATE
from text.formats.player import NAMES, QUESTION, SPECIAL, TEMPLATES, Player, player_of

from localspec.text.formats.choice import format_of, knows_thinking
from localspec.text.parts import Tool

CALLS = [
    {"id": "call_1", "name": "read", "arguments": '{"path": "a"}'},
    {"id": "call_2", "name": "list", "arguments": {"path": "b"}},
]
RESULTS = [
    {"role": "tool", "tool_call_id": "call_2", "content": "B"},
    {"role": "tool", "tool_call_id": "call_1", "content": "A"},
]
CALLING = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS}
LOOP = [*QUESTION, CALLING, *RESULTS]
Q = '<|"|>'


def test_the_template_chooses_the_format():
    sources = [*TEMPLATES.values(), TEMPLATE, ""]
    kinds = ["Harmony", "Gemma4", "Mistral", "Granite", "QwenXml", "Hermes"]
    assert [type(format_of(source)).__name__ for source in sources] == kinds
    assert [*map(knows_thinking, sources)] == [True, True, True, False, True, False]


def test_harmony_shows_every_call_with_its_own_result():
    def exchange(name, path):
        return (
            f'<|start|>assistant to=functions.{name}<|channel|>commentary json<|message|>{{"path": "{path}"}}<|call|>'
            f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{path.upper()}<|end|>"
        )

    calls = exchange("read", "a") + exchange("list", "b")
    assert player_of("harmony").render(LOOP).text.endswith(f"<|message|>Hm.\n\nWait.<|end|>{calls}<|start|>assistant")


@pytest.mark.parametrize(("effort", "level"), [(None, "medium"), ("none", "low"), ("minimal", "low"), ("max", "high")])
def test_harmony_s_efforts(effort, level):
    assert f"effort {level}<|end|>" in player_of("harmony").render(effort=effort).text


def test_harmony_takes_any_default_of_an_enum():
    tool = Tool("read", "", {"properties": {"mode": {"enum": [1, 2], "default": 2}, "other": True}})
    assert "read = 2<|end|>" in player_of("harmony").render(tools=[tool]).text


def test_gemma_s_results_stand_inside_the_turn_and_every_turn_is_opened_and_closed():
    turn = (
        f"<|turn>model\n<|channel>thought\nHm.\n<channel|><|tool_call>call:read{{path:{Q}a{Q}}}<tool_call|>"
        f"<|tool_call>call:list{{path:{Q}b{Q}}}<tool_call|><|tool_response>response:read{{value:{Q}A{Q}}}"
        f"<tool_response|><|tool_response>response:list{{value:{Q}B{Q}}}<tool_response|>"
    )
    silent, question = [CALLING | {"content": ""}, *RESULTS], "<|turn>user\nHi<turn|>\n"
    for messages, end in [
        (silent, turn),
        ([*silent, *QUESTION], f"{turn}<turn|>\n{question}<|turn>model\n"),
        ([*LOOP[1:], *LOOP[1:]], f"{turn}Wait.<turn|>\n" * 2 + "<|turn>model\n"),
    ]:
        assert player_of("gemma4").render([*QUESTION, *messages], effort="low").text.endswith(question + end)


def test_gemma_s_first_template_gets_the_results_in_the_message_of_the_calls():
    source = "{# <|turn> <|tool_call> #}{% for m in messages %}{% for r in m.tool_responses %}"
    source += "{{ r.name }}={{ r.response }};{% endfor %}{% endfor %}"
    assert Player(source).render(LOOP).text.endswith("read=A;list=B;")


def test_gemma_thinks_only_on_request():
    texts = [player_of("gemma4").render(effort=effort).text for effort in (None, "none", "low")]
    assert ["<|think|>" in text for text in texts] == [False, False, True]


def test_mistral_gets_short_ids_thinking_as_a_block_and_results_in_the_calls_order():
    text = player_of("mistral").render(LOOP).text
    first, second = re.findall(r"\[CALL_ID\](\w+)", text)
    assert first != second and text == (
        f'[INST]Hi[/INST][THINK]Hm.[/THINK]Wait.[TOOL_CALLS]read[CALL_ID]{first}[ARGS]{{"path": "a"}}'
        f'[TOOL_CALLS]list[CALL_ID]{second}[ARGS]{{"path": "b"}}</s>'
        f"[TOOL_RESULTS]{first}:A[/TOOL_RESULTS][TOOL_RESULTS]{second}:B[/TOOL_RESULTS]"
    )
    assert player_of("mistral").render([*LOOP, *QUESTION]).text.startswith(text)


@pytest.mark.parametrize(("effort", "level"), [(None, "none"), ("none", "none"), ("low", "high")])
def test_mistral_s_two_efforts(effort, level):
    assert Player("{{ reasoning_effort }}" + TEMPLATES["mistral"]).render(effort=effort).text.startswith(level)


def test_mistral_s_thinking_is_opened_before_a_grammar_only_for_a_reasoning_model():
    sources = [TEMPLATES["mistral"], TEMPLATES["mistral"].replace("[THINK]a draft[/THINK]", "")]
    texts = [Player(source).render(tools=[Tool("read", "", {}, strict=True)]).text for source in sources]
    assert [text.endswith("[THINK]") for text in texts] == [True, False]


def test_granite_s_calls_are_content_after_a_real_tag():
    player = player_of("granite")
    rendered = player.render(LOOP)
    calls = '[{"name": "read", "arguments": {"path": "a"}}, {"name": "list", "arguments": {"path": "b"}}]'
    assert f"Wait.<|tool_call|>{calls}<|end_of_text|><|start_of_role|>tool_response<|end_of_role|>A" in rendered.text
    assert rendered.ids.count(player.tokenizer.control_ids["<|tool_call|>"]) == 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("roles", ["a", "uaau", "uctu", "uctctau", "tu", "uat", "ucttt", "ueu", "suasu", "ucu", "ct"])
def test_any_order_of_roles_is_rendered_and_loses_no_text(name, roles):
    """`c` calls twice without ids, and `e` is an empty answer."""
    names = {"s": "system", "u": "user", "t": "tool"}
    messages = [
        {"role": names.get(role, "assistant"), "content": "" if role == "e" else f"text-{at}"}
        | ({"tool_calls": [call | {"id": None} for call in CALLS]} if role == "c" else {})
        for at, role in enumerate(roles)
    ]
    text = player_of(name).render(messages).text
    assert sorted(re.findall(r"text-\d", text)) == [each["content"] for each in messages if each["content"]]


@pytest.mark.parametrize("name", NAMES)
def test_no_message_can_spell_a_control_token(name):
    def special_ids(text):
        call = CALLS[0] | {"arguments": {"path": text}}
        calling = CALLING | {"content": text, "reasoning_content": text, "tool_calls": [call]}
        rendered = player.render([{"role": "user", "content": text}, calling, RESULTS[1] | {"content": text}])
        assert text in rendered.text
        return [token for token in rendered.ids if SPECIAL.fullmatch(player.tokenizer.vocabulary.tokens[token])]

    player = player_of(name)
    assert special_ids("".join(SPECIAL.findall(TEMPLATES[name]))) == special_ids("plain")
