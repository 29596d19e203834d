"""GBNF grammars allow exactly their language, which a plain expansion of the rules lists."""

import itertools
import json
import random
import threading

import pytest
from text.forms import FORMATS
from text.grammar.walker import Walker
from text.vocabularies import byte_level_keys, decode

from localspec.errors import LocalspecError
from localspec.text.grammar.gbnf import MAX_RULES, gbnf_grammar

JSON = r"""
root   ::= object   # a comment, with a " in it
value  ::= object | array | text | number | ("true" | "false" | "null") gap
object ::= "{" gap ( text ":" gap value ("," gap text ":" gap value){0,2} )? "}" gap
array  ::=
    "[" gap (
        value ("," gap value)?
    )? "]" gap
text   ::= "\"" ( [^"\\\x00-\x1F] | "\\" (["\\/nt] | "u00" [0-9a-f]{2}) ){0,9} "\"" gap
number ::= "-"? ("0" | [1-9] [0-9]{0,3}) ("." [0-9]{1,2})? gap
gap    ::= | " " | "\n" [ \t]{0,2}
"""
LONGEST = 4


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level_keys())


def allows(walker, grammar, text, after="prompt"):
    return walker.accepts(walker.compiler.compile(gbnf_grammar(grammar, FORMATS["xml"].lead_to_answer(after))), text)


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ('("a" | "ab") "bc"', ["abc", "abbc"], ["ab", "bc"]),
        ('word "a"\nword ::= [a-z]+', ["aa", "banana"], ["a", "ab"]),
        (r'"\u00e9a" "\U0001F600" "\x41\[\]\\\"" "é/"', ['éa😀A[]\\"é/'], ["ea"]),
        (". .", ["\n😀", "ab"], ["a", "abc"]),
        (r"[a&&b~~/[\]^-]+", ["&~/[]^-ab"], ["c", ""]),
        (r"[^a-c\n] [+-] [-1]", ["d+-", "é-1"], ["b+1", "\n+1", "d,1"]),
        ('"ab"{2} "c"{1,} "d"{ 0 , 2 } "e"{0}', ["ababc", "ababcccdd"], ["abbc", "ababcddd", "ababce"]),
        ('Start start\nStart ::= "1"\nstart ::= "top" | "rule_1" | ', ["1top", "1rule_1", "1"], ["1TOP"]),
        ('"a"?', ["", "a"], ["aa"]),
    ],
)
def test_a_grammar_allows_its_strings_and_no_others(walker, body, good, bad, recursive):
    grammar = f'root ::= first | "(" root ")"\nfirst ::= {body}' if recursive else f"root ::= {body}"
    assert [text for text in good + bad if allows(walker, grammar, text)] == good


def random_rule(generator, names, depth=0):
    """Its GBNF, and its strings as a function of every rule's."""
    kind = generator.choice(["text", "text", "name"] + ["sequence", "sequence", "choice", "repeat"] * (depth < 3))
    if kind == "text":
        text = generator.choice(["a", "b", "ab", "ba", "aa", ""])
        return f'"{text}"', lambda _: {text}
    if kind == "name":
        name = generator.choice(names)
        return name, lambda known: known[name]
    (left, lefts), (right, rights) = (random_rule(generator, names, depth + 1) for _ in range(2))

    def joined(first, second):
        return {a + b for a in first for b in second if len(a + b) <= LONGEST}

    def repeated(known):
        strings = {""}
        for _ in range(LONGEST):
            strings |= joined(strings, lefts(known))
        return strings

    return {
        "sequence": (f"{left} {right}", lambda known: joined(lefts(known), rights(known))),
        "choice": (f"({left} | {right})", lambda known: lefts(known) | rights(known)),
        "repeat": (f"({left})*", repeated),
    }[kind]


@pytest.mark.parametrize("seed", range(30))
def test_random_grammars(walker, seed):
    generator, names = random.Random(seed), ["root", "other"]
    rules = {name: random_rule(generator, names if seed % 2 else ["last"]) for name in names}
    known = {"root": {"b"}, "other": {"b"}, "last": {"ab"}}
    for _ in range(4 * LONGEST):
        known |= {name: known[name] | strings(known) for name, (_, strings) in rules.items()}
    grammar = "\n".join(['last ::= "ab"', *(f'{name} ::= "b" | {text}' for name, (text, _) in rules.items())])
    texts = ["".join(each) for length in range(LONGEST + 1) for each in itertools.product("ab", repeat=length)]
    assert {text for text in texts if allows(walker, grammar, text)} == known["root"], grammar


def test_random_walks_through_a_json_grammar_are_json(walker):
    for seed in range(10):
        ids = walker.walk(walker.compiler.compile(gbnf_grammar(JSON)), seed, tempted=0.3)
        assert isinstance(json.loads(decode(walker.tokenizer, ids)), dict)


@pytest.mark.parametrize("grammar", ['root ::= "\\n"? "a"', 'root ::= "\\n"? "a" | "(" root'])
def test_the_line_ends_after_the_thinking_are_no_part_of_the_answer(walker, grammar):
    allowed = [count for count in range(5) if allows(walker, grammar, "\n" * count + "a", after="thinking")]
    assert allowed == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start ::= "a"', "does not define the rule 'root'"),
        ("root ::= missing", "does not define the rule 'missing'"),
        ('start: "a"', "line 1, a rule must start like"),
        ('root ::= "a"\nb ::= "open', 'line 2, this " is not closed'),
        ('root ::= ("a"\nb ::= "c"', r"this \( is not closed"),
        ('root ::= "a")', r"\) is not expected"),
        ('root ::= "\\d"', r"\\d is not an escape"),
        ("root ::= * [a]", "nothing to repeat"),
        ("root ::= [a]{3,2}", "counts must rise"),
        ("root ::= [a]{99999}", "at most 2000"),
        ("root ::= [z-a]", "cannot be enforced"),
        ("root ::= root", "cannot be enforced"),
        ("root ::= <think> [a]", "tokens such as <think>"),
        ("root ::= " + "(" * 5000, "nested more than 64"),
        ("root ::= " + '("a")' * 3000, "more than 2,000 rules"),
        ("root ::= " + '"' * 300_001, "more than 262,144 characters"),
        ("root ::= " + "a-" * 100_000 + " " * 50_000, "does not define"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(walker, grammar, cause):
    with pytest.raises(LocalspecError, match=cause):
        walker.compiler.compile(gbnf_grammar(grammar))


@pytest.mark.parametrize("end", ['"b"', '"b" | root'])
def test_the_longest_chain_of_rules_fits_on_a_thread_s_stack(walker, end):
    last, allowed = MAX_RULES - 2, []
    grammar = "\n".join(["root ::= r0", *(f'r{at} ::= "a" | r{at + 1}' for at in range(last)), f"r{last} ::= {end}"])
    thread = threading.Thread(target=lambda: allowed.append(allows(walker, grammar, "b")))
    thread.start()
    thread.join()
    assert allowed == [True]
