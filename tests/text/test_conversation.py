"""What clients send, through templates that are strict in different ways."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from server.synthetic import TEMPLATE
from text.vocabularies import byte_level_keys, metadata_of

from localspec.errors import LocalspecError
from localspec.text.parts import Tool
from localspec.text.templates.conversation import ChatDialect
from localspec.text.templates.template import ChatTemplate
from localspec.text.tokenizer.id_cache import IdCache
from localspec.text.tokenizer.tokenizer import Tokenizer

PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
    "{% endif %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
)
DROPS_LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' or m == messages[0] %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
)
TOOL = Tool("read", "Reads.", {"type": "object"})


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(metadata_of(**byte_level_keys()))


@pytest.fixture(scope="module")
def render(tokenizer):
    made = {}

    def call(messages, source=TEMPLATE, tools=(), effort=None, **variables):
        template = made.setdefault(source, ChatTemplate(metadata_of(chat_template=source), tokenizer))
        dialect = ChatDialect(template)
        return template.render(dialect.messages(messages, tools), **dialect.variables(tools, effort, variables))[1]

    return call


def turns(*roles):
    return [{"role": role, "content": f"m{index}"} for index, role in enumerate(roles)]


def test_leading_instructions_are_merged(render):
    text = render(turns("developer", "system", "user", "user"), effort="medium")
    assert text.startswith(
        "<|im_start|>system\nm0\n\nm1<|im_end|>\n<|im_start|>user\nm2<|im_end|>\n<|im_start|>user\nm3"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, "[system:m0][user:m1][assistant:m2][system:m3][user:m4]"),
        (DROPS_LATE_SYSTEM, "[system:m0][user:m1][assistant:m2][user:m3][user:m4]"),
        (ALTERNATING, "[user:m0\n\nm1][assistant:m2][user:m3\n\nm4]"),
    ],
)
def test_a_late_system_message_stays_where_it_stands(render, source, expected):
    assert render(turns("system", "user", "assistant", "developer", "user"), source) == expected


def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(render):
    before = render(turns("system", "user", "assistant")).rpartition("<|im_start|>assistant")[0]
    assert render(turns("system", "user", "assistant", "system")).startswith(f"{before}<|im_start|>user\nm3")


@pytest.mark.parametrize("roles", [("system", "assistant", "tool"), ("system",), ("assistant",)])
def test_a_conversation_without_a_question_is_rendered(render, roles):
    text = render(turns(*roles))
    assert all(f"m{index}" in text for index in range(len(roles)))
    assert "Continue." not in render(turns(*roles), PLAIN)


@pytest.mark.parametrize(
    ("effort", "hint"),
    [
        *[(effort, "Think briefly.") for effort in ("minimal", "low")],
        ("medium", "user"),
        *[(effort, "Think at length.") for effort in ("high", "xhigh", "max", None)],
    ],
)
def test_each_effort_becomes_a_level_that_the_template_knows(render, effort, hint):
    text = render(turns("user"), effort=effort)
    assert hint in text.partition("<|im_end|>")[0] and text.endswith("<think>\n")
    assert render(turns("user"), reasoning_effort=effort, enable_thinking=None) == text


def test_a_template_that_takes_any_effort_gets_a_usual_one(render):
    assert render(turns("user"), "{{ reasoning_effort }} " + PLAIN, effort="max").startswith("high ")


def test_effort_none_turns_thinking_off(render):
    assert render(turns("user"), effort="none").endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "extreme"}, "one of none, minimal"),
        ({"enable_thinking": "false"}, "true or false"),
        ({"add_generation_prompt": 0}, "set by localspec"),
    ],
)
def test_bad_variables_are_refused(render, options, message):
    with pytest.raises(LocalspecError, match=message):
        render(turns("user"), **options)


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [
        *[(each, "<parameter=path>\na.txt\n</parameter>\n") for each in ({"path": "a.txt"}, '{"path": "a.txt"}')],
        ('{"path": "a.t', "<parameter=path>\na.t\n</parameter>\n"),
        *[(each, "") for each in ("", None, "[1]", "not JSON", '{"pa', "[" * 5000)],
    ],
)
def test_any_replayed_arguments_are_rendered(render, arguments, rendered):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "read", "arguments": arguments}]}
    assert f"<function=read>\n{rendered}</function>" in render([*turns("user"), call], tools=[TOOL])


def test_thinking_sent_back_inline_is_rendered_once(render):
    inline = {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes"}
    apart = {"role": "assistant", "content": "Yes", "reasoning_content": "hm"}
    assert render([*turns("user"), inline]) == render([*turns("user"), apart])


def test_a_template_without_tools_gets_them_as_text(render):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "read", "arguments": "{}"}]}
    text = render([*turns("user"), call, {"role": "tool", "content": "done"}], PLAIN, [TOOL])
    assert text.startswith("[system:You can call") and '"description": "Reads."' in text
    assert text.endswith(
        '[assistant:<tool_call>\n{"name": "read", "arguments": {}}\n</tool_call>]'
        "[user:<tool_response>\ndone\n</tool_response>]"
    )


def test_a_follow_up_tokenizes_only_what_is_new(tokenizer, monkeypatch):
    template = ChatTemplate(metadata_of(chat_template=TEMPLATE), tokenizer)
    longer = turns("user", "assistant", "user", "assistant", "user")
    expected = ChatTemplate(metadata_of(chat_template=TEMPLATE), tokenizer).render(longer)[0]
    template.render(longer[:-1])
    seen, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: seen.append(text) or encode(text, **options))
    assert template.render(longer)[0] == expected
    assert seen == ["user\nm4"]


def test_the_id_cache_forgets_what_was_used_longest_ago():
    seen = []
    cache = IdCache(lambda text: seen.append(text[0]) or [len(text)], capacity=2500)
    assert [list(cache.of(letter * 1000)) for letter in "abacab"] == [[1000]] * 6
    assert seen == ["a", "b", "c", "b"]


def test_a_span_that_is_slow_to_encode_holds_up_no_other():
    with ThreadPoolExecutor(1) as pool:
        cache = IdCache(lambda text: pool.submit(cache.of, "short").result(60) if text == "long" else [5])
        assert cache.of("long") == (5,)
