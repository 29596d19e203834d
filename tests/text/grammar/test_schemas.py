"""A tool's schema, from its grammar to the arguments that are read back. jsonschema and `re` are the oracles.

zod-schemas.json is what zod 4.6 and zod-to-json-schema 3.25 write for an object with one field of each ordinary type.
"""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from server.scripted import xml_call
from text.forms import FORMATS, call_text
from text.grammar.walker import Walker, read_call
from text.vocabularies import byte_level_keys, decode

from localspec.errors import LocalspecError
from localspec.text.parts import Tool

FORMS = pytest.mark.parametrize("form", ["xml", "json", "gemma4"])
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ZOD = json.loads(Path(__file__).with_name("zod-schemas.json").read_text())


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level_keys())


def having(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def passes(walker, form, schema, arguments, strict=True, **options):
    """Whether the grammar allows the call. If it does, the same arguments must be read back."""
    tool, text = Tool("t", "", schema, strict), call_text(form, "t", arguments, **options)
    if allowed := walker.accepts(walker.matcher(None, form, [tool]), text):
        assert json.dumps(read_call(form, tool, text)) == json.dumps(arguments)
    return allowed


def walks(walker, form, schema, count):
    """The arguments of each walk that ends. Only where there is a set are they read as strict, and so validated."""
    tool = Tool("t", "", schema, "uniqueItems" in json.dumps(schema))
    for seed in range(count):
        if ids := walker.walk(walker.matcher(None, form, [Tool("t", "", schema, True)]), seed, tempted=0.5, most=600):
            yield read_call(form, tool, decode(walker.tokenizer, ids))


@FORMS
@pytest.mark.parametrize("strict", [False, True])
def test_parameters_come_in_any_order_at_any_depth(walker, form, strict):
    inner = having(limit=INTEGER, offset=INTEGER, path=STRING) | {"required": ["path"]}
    outer = having(edits={"type": "array", "items": inner})
    for size in range(4):
        for pairs in itertools.permutations({"limit": 5, "offset": 2, "path": "a"}.items(), size):
            arguments = dict(pairs)
            assert passes(walker, form, inner, arguments, strict) == ("path" in arguments)
            assert passes(walker, form, outer, {"edits": [arguments]}, strict, indent=2) == ("path" in arguments)
    twice = call_text(form, "t", {"path": "a", "PATH": "b"}).replace("PATH", "path")
    assert not walker.accepts(walker.matcher(None, form, [Tool("t", "", inner, strict)]), twice)


@FORMS
@pytest.mark.parametrize("required", [0, 30, 100])
def test_a_hundred_parameters(walker, form, required):
    keys = [f"k{index}" for index in range(100)]
    schema = having(**dict.fromkeys(keys, INTEGER)) | {"required": keys[:required]}
    order = [*keys[:48][::-1], *keys[48:]] if required == 100 else keys[::-1]
    assert passes(walker, form, schema, dict.fromkeys(order, 1))
    assert passes(walker, form, schema, dict.fromkeys([key for key in order if key != "k29"], 1)) == (not required)


def test_an_answer_keeps_its_required_properties_in_order_and_loses_no_optional_one(walker):
    schema = having(note=STRING, why=STRING, result=STRING) | {"required": ["result", "why"]}
    for keys in itertools.permutations(["note", "why", "result"]):
        allowed = walker.accepts(walker.matcher(schema), json.dumps(dict.fromkeys(keys, "é")))
        assert allowed == (keys.index("why") < keys.index("result"))


@FORMS
@pytest.mark.parametrize(
    "reference",
    ["#/properties/code/anyOf/0", "#/$defs/a~1b%20c", "#/$defs/pair/items/1", "#text", "urn:inner", "urn:inner#/x"],
)
def test_a_reference_may_point_anywhere(walker, form, reference):
    definitions = {"a/b c": STRING | {"$anchor": "text"}, "pair": {"items": [INTEGER, STRING]}}
    definitions["inner"] = STRING | {"$id": "urn:inner", "x": STRING}
    schema = having(code={"anyOf": [STRING, {"type": "null"}]}, zip={"$ref": reference}) | {"$defs": definitions}
    assert passes(walker, form, schema, {"zip": "90210", "code": None}, strict=False)
    assert form == "xml" or not passes(walker, form, schema, {"zip": 90210, "code": None}, strict=False)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"allOf": [STRING, {"minLength": 1}]}, "12"),
        ({"$ref": "#/$defs/anything", "type": "string"}, "12"),
        ({"type": "string", "anyOf": [{"maxLength": 2}, {"minLength": 9}]}, "12"),
        ({"anyOf": [{"type": "integer", "minimum": 100}, STRING]}, "12"),
        ({"anyOf": [{"type": "integer", "minimum": 100}, STRING]}, 123),
        ({"anyOf": [{"type": "array", "items": STRING}, STRING]}, "[1]"),
        ({"enum": ["1", 2]}, "1"),
        *(({"type": ["string", "integer", "null", "array"], "minLength": 12}, each) for each in (None, 7, [1], ["a"])),
        ({"type": ["string", "array"], "minLength": 1}, "[WIP] a title"),
        ({"type": ["string", "object"], "maxLength": 3}, {"a": "long enough"}),
        (STRING, "<a>\n  <parameter>b</parameter>\n  <parameter>\n</parameter>\nc\n<parameter>d</parameter>\n</a>\n"),
        ({"type": "string", "minLength": 1, "maxLength": 100_000}, "<p>\n</p>\n" * 30),
    ],
)
def test_a_bare_value_is_read_as_the_type_that_obeys_the_schema(walker, schema, value):
    assert passes(walker, "xml", having(a=schema, b=STRING) | {"$defs": {"anything": {}}}, {"a": value, "b": "c"})


def test_a_value_may_lack_the_line_break_before_its_closing_tag(walker):
    tool = Tool("t", "", having(a=STRING, b=STRING), True)
    text = xml_call("t", a="x", b="y").replace("\n</parameter>", "</parameter>")
    assert walker.accepts(walker.matcher(None, "xml", [tool]), text)
    assert read_call("xml", tool, text) == {"a": "x", "b": "y"}


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    tricks: set[Colour]


PYDANTIC_TYPES = [
    *(Path, pydantic.FilePath, bytes, pydantic.SecretStr, re.Pattern, decimal.Decimal, pydantic.AnyUrl, Any),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, pydantic.UUID4),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyNetwork, pydantic.PositiveFloat, pydantic.ByteSize),
    *(set[str], frozenset[int], set[bool], set[Colour], set[tuple[int, str]] | None, list[set[Colour]]),
    *(tuple[int, str], tuple[()], dict[str, int], dict[Colour, bool], dict[int, str], dict[str, Any], int | str | None),
    pydantic.conset(pydantic.conint(ge=1, le=4), min_length=1),
    pydantic.conset(pydantic.constr(pattern="^[ab]{2}$"), max_length=4),
    pydantic.condecimal(max_digits=5, decimal_places=2),
    dict[pydantic.constr(pattern="^k[0-9]$"), bool],
    dict[pydantic.constr(max_length=2), None],
    Annotated[dict[str, bool], pydantic.Field(min_length=1, max_length=2)],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
]
HAND_WRITTEN = [
    having(repo={"type": "string", "pattern": "^[^/]+/[^/]+$"}, note={"type": "string", "minLength": 10}),
    having(a=INTEGER, b=INTEGER, c=INTEGER) | {"required": ["b"], "minProperties": 2, "maxProperties": 2},
    having(a=STRING, b=STRING) | {"required": [], "oneOf": [having(a=STRING), having(b={"const": "x"})]},
    {"allOf": [having(a=INTEGER, b={}), {"properties": {"a": {"minimum": 3}, "b": {"type": "null"}}}]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "required": ["a"]},
    {"type": "object", "additionalProperties": False},
    having(a={"enum": ["a", "bb", 3], "minLength": 2}, b={"type": "array", "prefixItems": [INTEGER], "items": False}),
    having(a={"allOf": [{"enum": [1, "a", [1]]}, {"enum": [True, "a", [True]]}]}),
    having(a={"anyOf": [having(b=False, c={}) | {"required": [], "minProperties": 2}, INTEGER]}),
]
SCHEMAS = {
    str(kind)[:70]: pydantic.create_model("M", __config__={"extra": "forbid"}, v=kind) for kind in PYDANTIC_TYPES
}
SCHEMAS = {name: model.model_json_schema() for name, model in SCHEMAS.items()} | ZOD | dict(enumerate(HAND_WRITTEN))


@FORMS
@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_model_writes_under_an_ordinary_schema_validates(walker, form, name):
    schema = SCHEMAS[name]
    ended = list(itertools.islice(walks(walker, form, schema, 30), 4))
    assert ended
    # Beyond `re`; beyond binary fractions; and with bounds that are left to the check of the finished call.
    if "\\p{" in json.dumps(schema) or name in ("4 cents", "4 f32"):
        return
    for arguments in ended:
        jsonschema.validate(arguments, schema)


@FORMS
@pytest.mark.parametrize(
    ("items", "values"),
    [
        (STRING, ["a", "ab", "", 'é"', "b"]),
        (INTEGER, [1, 12, 2, -1]),
        ({"enum": ["aa", "ab", "c"]}, ["ab", "aa", "c"]),
        (having(a=INTEGER), [{"a": 1}, {"a": 12}]),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_an_item_that_a_set_repeats_is_left_out(walker, form, items, values, indent):
    plain = {"type": "array", "items": items}
    optional_set = {"anyOf": [plain | {"uniqueItems": True}, {"type": "null"}]}
    tool = Tool("t", "", having(a={"type": "array", "items": optional_set}, b=plain), True)
    for repeated in values:
        written = {"b": values * 2, "a": [None, [repeated, repeated], [*values, repeated, *values]]}
        text = call_text(form, "t", written, indent=indent)
        assert walker.accepts(walker.matcher(None, form, [tool]), text)
        assert read_call(form, tool, text) == {"b": values * 2, "a": [None, [repeated], values]}
    parser = FORMATS[form].parser([tool])
    parts = parser.push(text[:-30]) + parser.finish(cut_off=True)
    assert [part.kind for part in parts] == ["call", "arguments"] and parts[1].text.lstrip("{ \n").startswith('"b"')


@FORMS
@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [({}, [1e-05, -2.5e30, 0.5, -3], []), ({"exclusiveMinimum": 0, "maximum": 1}, [1e-05, 1], [0, -1e-05, 1e20, 1.5])],
)
def test_a_number_may_have_an_exponent(walker, form, bounds, good, bad):
    schema = having(a={"type": "number"} | bounds)
    assert [each for each in good + bad if passes(walker, form, schema, {"a": each})] == good


@FORMS
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@\w+\.[a-z]{2,}$"}, "a.b@c.de", "a..b@c.de"),
        ({"pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)\w+$", "minLength": 8, "maxLength": 64}, "Passw0rd", "password"),
        ({"pattern": r"^(?!.*\.\.)(?!/).+$", "maxLength": 4096}, "src/a.py", "src/../a.py"),
        ({"pattern": r"^(?!.*\.\.)(?!/).+$", "maxLength": 255}, "src/a.py", "/a.py"),
        ({"pattern": r"^(?!.*\.\.).{1,255}$"}, "src/a.py", "src/../a.py"),
        ({"oneOf": [{"const": f"c{index}"} for index in range(3000)]}, "c2999", "c3000"),
    ],
)
def test_demanding_strings(walker, form, schema, good, bad):
    assert [passes(walker, form, having(a=STRING | schema), {"a": each}) for each in (good, bad)] == [True, False]


def random_schema(rng, depth=0):
    def some(**keywords):
        return {keyword: make() for keyword, make in keywords.items() if rng.random() < 0.4}

    def inner():
        return random_schema(rng, depth + 1) if rng.random() < 0.9 else rng.choice([True, False])

    def small():
        return rng.randint(0, 3)

    kind = rng.choice(
        ["object", "object", "array", "anyOf", "allOf"] * (depth < 3) + ["string", "number", "enum"] * depth
    )
    if kind == "object" or not depth:
        return {"type": "object", "properties": {key: inner() for key in rng.sample("abc", small())}} | some(
            required=lambda: rng.sample("abc", rng.randint(0, 2)),
            additionalProperties=inner,
            patternProperties=lambda: {"^[bx]$": inner()},
            minProperties=small,
            maxProperties=lambda: small() + 1,
        )
    if kind == "array":
        return {"type": "array"} | some(
            items=inner, prefixItems=lambda: [inner(), inner()], minItems=small, maxItems=small
        )
    if kind == "string":
        return {"type": ["string", "null"]} | some(minLength=small, maxLength=small, pattern=lambda: "^a|/$")
    if kind == "number":
        return {"type": rng.choice(["number", "integer"])} | some(minimum=small, exclusiveMaximum=small)
    return {kind: rng.sample([1, "1", None, "a", True, [1]], 3) if kind == "enum" else [inner(), inner()]}


@FORMS
def test_whatever_a_model_writes_under_a_random_schema_validates(walker, form, seeds=range(60)):
    checked = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed))
        try:
            walker.matcher(None, form, [Tool("t", "", schema, True)])
        except LocalspecError as error:
            assert "no value can obey it" in str(error), seed
            continue
        for arguments in walks(walker, form, schema, 3):
            checked += 1
            if "minProperties" not in str(schema):  # an undeclared key may come twice
                jsonschema.validate(arguments, schema)
    assert checked > len(seeds)


def random_pattern(rng, depth=0):
    def atom():
        if depth < 2 and rng.random() < 0.3:
            return f"({rng.choice(['', '?:', '?=', '?!'])}{random_pattern(rng, depth + 1)})"
        plain = rng.choice(["a", "b", "/", '"', r"\\", r"\n", ".", "[^a]", '[a-b"]', r"\w", r"\S", r"[\s\S]"])
        return plain + rng.choice(["", "", "?", "*", "+?", "{1,2}"])

    def sequence():
        middle = "".join(atom() for _ in range(rng.randint(1, 3)))
        return "^" * (not depth and rng.random() < 0.6) + middle + r"\Z" * (rng.random() < 0.5 / (1 + depth))

    return "|".join(sequence() for _ in range(rng.choice([1, 1, 2])))


@FORMS
def test_a_pattern_allows_exactly_what_it_matches(walker, form):
    rng, outcomes = random.Random(0), []
    for _ in range(80):
        pattern = random_pattern(rng)
        schema = having(a={"anyOf": [{"type": "string", "pattern": pattern}, {"type": "null"}]})
        for text in ("".join(rng.choices('ab/"\\\n', k=rng.randint(0, 4))) for _ in range(6)):
            outcomes.append(bool(re.search(pattern, text)))
            assert passes(walker, form, schema, {"a": text}) == outcomes[-1], (pattern, text)
    assert 0.2 < sum(outcomes) / len(outcomes) < 0.8


@FORMS
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2026-12-31"], ["2023-02-29", "2026-04-31", "today"]),
        ("date-time", ["2026-12-29T10:00:00Z", "2026-12-29T10:00:00.5+01:00"], ["2026-12-29T25:00:00Z"]),
        ("duration", ["P1DT2H", "PT0.5S"], ["P", "P1DT"]),
        ("email", ["a.b+c@example.org"], ["a@", "a..b@c.d"]),
        ("ipv4", ["10.0.0.255"], ["10.0.0.256"]),
        ("ipv6", ["::1", "1:2:3:4:5:6:7:8", "fe80::1:2"], ["1::2::3", "1:2:3"]),
        ("uri", ["https://example.org/a?b=c%20#d"], ["no scheme"]),
        ("path", ["anything at all"], []),
    ],
)
def test_formats(walker, form, name, good, bad):
    schema = having(a={"type": "string", "format": name})
    assert [each for each in good + bad if passes(walker, form, schema, {"a": each})] == good


@FORMS
@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"pattern": r"^(a)\1$"}, "back-reference"),
        ({"pattern": "(?<=a)b"}, "look-behind"),
        ({"pattern": "^((?!b).)*$"}, "inside a repetition"),
        ({"pattern": "[a"}, "no regular expression"),
        ({"pattern": r"\p{Unheard}"}, "grammar engine"),
        ({"pattern": "(" * 2000}, "nested"),
        ({"pattern": "^(a{1,1000}){1,1000}$"}, "large counts"),
        ({"pattern": "(?=a)" * 1600}, "grammar engine|too many"),
        ({"const": "a" * 300_000}, "constant of over"),
        ({"required": ["a" * 300_000]}, "name or a constant"),
        ({"not": {"const": "b"}}, "keyword not"),
        ({"if": {"const": "b"}, "then": False}, "keyword if"),
        ({"$ref": "#/nowhere"}, "#/nowhere"),
        ({"$ref": "elsewhere.json"}, "elsewhere.json"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "no value"),
    ],
)
def test_only_a_strict_tool_is_refused_and_with_its_field_named(walker, form, field, cause):
    schema = having(outer=having(inner=field))
    assert passes(walker, form, schema, {"outer": {"inner": "aa"}}, strict=False) or "no value" in cause
    with pytest.raises(LocalspecError, match=f"the tool edit .* at outer.inner: .*({cause})"):
        walker.matcher(None, form, [Tool("other", "", {}, True), Tool("edit", "", schema, True)])


@FORMS
@pytest.mark.parametrize("pattern", ["^(?!_)", r"^(.)\1$"])
def test_no_key_is_lost_to_a_pattern_that_is_passed_over(walker, form, pattern):
    schema = having(a=INTEGER) | {"patternProperties": {pattern: STRING}, "required": []}
    assert passes(walker, form, schema, {"bb": "c"}, strict=False)


LINKS = {
    "plain": lambda link: link,
    "allOf": lambda link: {"allOf": [link, link]},
    "anyOf": lambda link: {"anyOf": [link, {"type": "null"}]},
    "doubling": lambda link: {"anyOf": [link | {"title": "a"}, link | {"title": "b"}]},
    "object": lambda link: {"anyOf": [{"type": "object", "properties": {"next": link}}, INTEGER]},
    "tuple": lambda link: {"type": ["array", "integer"], "prefixItems": [INTEGER] * 200 + [link]},
    "array": lambda link: {"type": ["array", "integer"], "items": link},
}


@FORMS
@pytest.mark.parametrize("kind", LINKS)
@pytest.mark.parametrize("length", [1000, 20_000])
def test_a_long_chain_of_definitions_works_or_if_strict_is_refused(walker, form, kind, length):
    chain = {f"d{at}": LINKS[kind]({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)} | {f"d{length}": INTEGER}
    schema = having(a={"$ref": "#/$defs/d0"}) | {"$defs": chain}
    assert passes(walker, form, schema, {"a": 7}, strict=False)
    if kind in ("plain", "allOf") or (kind, length) == ("anyOf", 1000):
        assert passes(walker, form, schema, {"a": 7}) and not passes(walker, form, schema, {"a": "x"})
    else:
        with pytest.raises(LocalspecError, match="the tool t"):
            walker.matcher(None, form, [Tool("t", "", schema, True)])


@FORMS
def test_a_strict_call_that_breaks_its_schema_is_never_whole(form):
    schema = having(a={"oneOf": [INTEGER, {"type": "number"}]}, b={"multipleOf": 0.01})
    parser = FORMATS[form].parser([Tool("t", "", schema, True)])
    assert parser.push(call_text(form, "t", {"a": 1.5, "b": 0.07}))[-1].kind == "call_end"
    parts = parser.push(call_text(form, "t", {"a": 1, "b": 0}) * 2) + parser.finish(cut_off=False)
    assert "".join(part.text for part in parts) == 't{"a": 1, "b": 0' and parser.violation == "oneOf at a"
