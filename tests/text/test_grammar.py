"""Random walks through the masks of a grammar, read back by the parser and checked by jsonschema."""

import json
from contextlib import suppress
from functools import partial

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.scripted import xml_call
from text.vocabularies import byte_level_keys, metadata_of, sentencepiece_keys, trained_sentencepiece

from localspec.errors import LocalspecError
from localspec.text.calls import CallParser
from localspec.text.grammar import answer_grammar
from localspec.text.matcher import GrammarCompiler
from localspec.text.parts import Tool
from localspec.text.reader import joined
from localspec.text.schema import definitions_for
from localspec.text.tokenizer import Tokenizer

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


class Walker:
    def __init__(self, keys):
        self.tokenizer = Tokenizer(metadata_of(**keys))
        self.vocabulary = self.tokenizer.vocabulary
        self.compiler = GrammarCompiler(self.tokenizer, self.vocabulary.piece, len(self.vocabulary) + 40)

    def matcher(self, schema=None, form="xml", tools=(), choice="required"):
        return self.compiler.compile(answer_grammar(schema, form, tools, choice, parallel=False, after_thinking=False))

    def allowed(self, mask):
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))

    def walk(self, matcher, seed):
        generator, ids = np.random.default_rng(seed), []
        while (token := int(generator.choice(self.allowed(matcher.masks([])[0])))) not in self.vocabulary.stop_ids:
            matcher.take(token)
            ids.append(token)
        return ids

    def accepts(self, matcher, text):
        ids = self.tokenizer.encode(text, add_special=False, parse_special=False, continues=True)
        return matcher._matcher.validate_tokens([*ids, min(self.vocabulary.stop_ids)]) == len(ids) + 1


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level_keys())


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def any_walker(request, walker):
    return walker if request.param == "byte-level" else Walker(sentencepiece_keys(trained_sentencepiece()))


@pytest.mark.parametrize("form", ["xml", "json"])
def test_every_walk_is_a_call_that_obeys_the_schema(any_walker, form):
    seen = set()
    for seed in range(25):
        text = any_walker.tokenizer.decode(any_walker.walk(any_walker.matcher(None, form, [TOOL]), seed))
        name, arguments, end = joined(CallParser(form, [TOOL]).push(text))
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


def test_json_cannot_go_on_in_blanks_for_ever(walker):
    assert [walker.accepts(walker.matcher({}), f"[{' ' * count}]") for count in (10, 200)] == [True, False]


@pytest.mark.parametrize("form", ["xml", "json"])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(walker, form):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert walker.walk(walker.matcher(None, form, [Tool("t", "", schema | {"properties": {}})]), 0)
    walker.matcher(None, form, [Tool("t", "", schema)])
    with pytest.raises(LocalspecError, match="uniqueItems"):
        walker.matcher(None, form, [Tool("t", "", schema, strict=True)])


@pytest.mark.parametrize("divisors", [[2**24], [1073741.824], [4096, 4097]])
def test_divisors_that_would_exhaust_memory_never_reach_llguidance(divisors):
    schema = {"properties": {"a": {"allOf": [{"multipleOf": each} for each in (10**9, 0.01, *divisors)]}}}
    grammar = partial(answer_grammar, None, "json", choice="required", parallel=False, after_thinking=False)
    assert grammar([Tool("t", "", schema)]).count("multipleOf") == len(divisors) + 1
    with pytest.raises(LocalspecError, match=f"multipleOf {divisors[-1]}"):
        grammar([Tool("t", "", schema, strict=True)])


@pytest.mark.parametrize("part", [{"const": 512 - 2**63}, {"enum": [1, [-1e300]]}, {"minimum": -(2**63)}])
def test_numbers_that_would_overflow_its_stack_never_reach_llguidance(walker, part):
    schema = {"properties": {"a": {"type": "integer"} | part}}
    assert walker.accepts(walker.matcher(None, "xml", [Tool("t", "", schema)]), xml_call("t", a=7))
    with pytest.raises(LocalspecError, match=f"{min(part)} .* is out of range"):
        walker.matcher(schema)
    assert walker.accepts(walker.matcher({"const": -(2**53)}), str(-(2**53)))


def test_a_vocabulary_that_llguidance_cannot_index_is_refused(walker):
    with pytest.raises(LocalspecError, match="too long to index"):
        GrammarCompiler(walker.tokenizer, lambda token: b"a" * 2000, len(walker.vocabulary))


KEYWORDS = ["type", "properties", "required", "enum", "const", "anyOf", "$ref", "pattern", "maxLength", "a", "nullable"]
NONSENSE = st.recursive(
    st.sampled_from([None, True, -1, 2.5, "", "a", "string", "#", "#/properties/a", "(", "/\n"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(NONSENSE, st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE, max_size=2))
def test_a_schema_that_makes_no_sense_is_at_worst_refused(walker, parameter, root):
    tool = Tool("t", "", {"properties": {"a": parameter}} | root)
    assert CallParser("xml", [tool]).push(xml_call("t", a="1"))[-1].kind == "call_end"
    with suppress(LocalspecError):
        walker.matcher(None, "xml", [tool])


def test_a_parameter_brings_only_the_definitions_that_it_reaches():
    table = {"a": {"items": [{"$ref": "#/$defs/b/items"}]}, "b": {"items": {"$ref": "#/$defs/a"}}, "c": {}}
    assert definitions_for({"$ref": "#/$defs/a"}, {"$defs": table})["$defs"].keys() == {"a", "b"}
    assert definitions_for({"type": "integer"}, {"$defs": table}) == {"$defs": {}}
    assert definitions_for({"$ref": "#/$defs/%63"}, {"$defs": table}) == {"$defs": table}
