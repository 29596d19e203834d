"""Random walks through the masks of a grammar, read back by the parser and checked by jsonschema."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.scripted import xml_call
from text.forms import FORMATS
from text.grammar.walker import Walker
from text.vocabularies import byte_level_keys, decode, sentencepiece_keys, trained_sentencepiece

from localspec.errors import LocalspecError
from localspec.text.grammar.answer import answer_grammar
from localspec.text.grammar.matcher import GrammarCompiler
from localspec.text.parts import Tool
from localspec.text.reader import joined

SCHEMA = {
    "type": "object",
    "properties": {
        "näme 😀": {"type": "string", "minLength": 1, "maxLength": 4},
        "code": {"type": "string", "pattern": "^\\d/[a-c]{2}$"},
        "size": {"allOf": [{"type": "integer", "minimum": 3}, {"type": "integer", "maximum": 5}]},
        "either": {"anyOf": [{"type": "null"}, {"enum": ['a"b', "c"]}]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    },
    "required": ["näme 😀", "size"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False}},
}
TOOL = Tool("draw", "", SCHEMA, strict=True)


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level_keys())


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def any_walker(request, walker):
    return walker if request.param == "byte-level" else Walker(sentencepiece_keys(trained_sentencepiece()))


@pytest.mark.parametrize("form", FORMATS)
def test_every_walk_is_a_call_that_obeys_the_schema(any_walker, form):
    seen = set()
    for seed in range(25):
        text = decode(any_walker.tokenizer, any_walker.walk(any_walker.matcher(None, form, [TOOL]), seed))
        name, arguments, end = joined(FORMATS[form].parser([TOOL]).push(text))
        assert (name.text, end.kind) == ("draw", "call_end")
        jsonschema.validate(json.loads(arguments.text), SCHEMA)
        seen |= set(json.loads(arguments.text))
    assert seen == set(SCHEMA["properties"])


def test_the_masks_of_drafts_are_those_of_one_token_at_a_time(walker):
    ids = walker.walk(walker.matcher(SCHEMA), 0)[:15]
    ahead, stepping = walker.matcher(SCHEMA), walker.matcher(SCHEMA)
    first, masks = ahead.masks([]), ahead.masks(ids)
    for mask, token in zip(masks, ids, strict=False):
        assert np.array_equal(stepping.masks([])[0], mask)
        stepping.take(token)
    banned = min(walker.vocabulary.stop_ids)
    assert np.array_equal(ahead.masks([banned, *ids[:2]]), first.repeat(4, axis=0))


def test_what_each_choice_allows(walker):
    good, bad = xml_call("draw", **{"näme 😀": "a", "size": 4}), xml_call("draw", size=4)
    texts = ["Hello <b>", good, f"So.\n{good}", bad, "{}"]

    def allowed(choice, schema=None):
        return [walker.accepts(walker.matcher(schema, "xml", [TOOL], choice), text) for text in texts]

    assert allowed("auto") == [True, True, True, False, True]
    assert allowed("required") == [False, True, False, False, False]
    assert allowed("none") == [True, False, False, False, True]
    assert allowed("auto", {"type": "object"}) == [False, True, False, False, True]


def test_a_call_under_auto_is_bound_whether_or_not_it_has_its_opening_tag(walker):
    def allowed(text):
        return walker.accepts(walker.matcher(None, "xml", [TOOL], "auto"), text)

    good, bad = xml_call("draw", **{"näme 😀": "a", "size": 4}), xml_call("draw", size=4)
    assert [allowed("So." + call.removeprefix("<tool_call>")) for call in (good, bad)] == [True, False]
    assert allowed("Write `<function=draw>` to draw.")


def test_json_takes_ordinary_formatting_and_no_other_white_space(walker):
    value = {"a": [1, {"b": [], "c": {}}, [[["d"]]]], "e": None}
    for options in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
        assert walker.accepts(walker.matcher({}), json.dumps(value, **options))
    assert walker.accepts(walker.matcher({}), '{ "a": [ 1 ] }')
    for text in ("[  1]", "[\n\n1]", "[1 ,2]", '{"a" :1}', '{"a":\n1}', "[\n     1]", "[1\n ]", "[\t1]", " 1", "1\n"):
        assert not walker.accepts(walker.matcher({}), text), text


@pytest.mark.parametrize("divisors", [[2**24], [1073741.824], [4096, 4097]])
def test_divisors_that_would_exhaust_memory_never_reach_llguidance(divisors):
    schema = {"properties": {"a": {"allOf": [{"multipleOf": each} for each in (10**9, 0.01, *divisors)]}}}
    grammar = partial(answer_grammar, None, FORMATS["json"], choice="required", parallel=False, after="prompt")
    assert "multipleOf" not in grammar([Tool("t", "", schema)])
    with pytest.raises(LocalspecError, match=f"at a: .*multipleOf {divisors[-1]}"):
        grammar([Tool("t", "", schema, strict=True)])


def test_numbers_that_would_overflow_its_stack_never_reach_llguidance(walker):
    assert walker.accepts(walker.matcher({"enum": [512 - 2**63, [-1e300]]}), str(512 - 2**63))
    assert walker.accepts(
        walker.matcher({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}), str(2**62 + 1)
    )
    with pytest.raises(LocalspecError, match="maximum beyond 64 bits"):
        walker.matcher({"maximum": 512 - 2**63})


def test_a_vocabulary_that_llguidance_cannot_index_is_refused(walker):
    with pytest.raises(LocalspecError, match="too long to index"):
        GrammarCompiler(walker.tokenizer, lambda token: b"a" * 2000, len(walker.vocabulary))


KEYWORDS = ["type", "properties", "required", "enum", "const", "anyOf", "$ref", "pattern", "maxLength", "a", "nullable"]
KEYWORDS += ["items", "prefixItems", "minItems", "uniqueItems", "propertyNames", "patternProperties", "minProperties"]
KEYWORDS += ["additionalProperties", "allOf", "not", "minimum", "exclusiveMaximum", "multipleOf", "format", "$id"]
NONSENSE = st.recursive(
    st.sampled_from([None, True, -1, 2.5, "", "a", "string", "#", "#/properties/a", "(", "/\n"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300, deadline=None)
@given(NONSENSE, st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE, max_size=2))
def test_a_schema_that_makes_no_sense_is_refused_only_if_strict(walker, parameter, root):
    tool = Tool("t", "", {"properties": {"a": parameter}} | root)
    assert FORMATS["xml"].parser([tool]).push(xml_call("t", a="1"))[-1].kind == "call_end"
    for form in ("xml", "json", "gemma4"):
        walker.matcher(None, form, [tool])
        with suppress(LocalspecError):
            walker.matcher(None, form, [replace(tool, strict=True)])
