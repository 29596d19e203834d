"""Compiles one JSON schema to Lark rules.

llguidance's own compiler fixes the order of properties, so a model that starts with a later one loses the earlier
ones. It is asked for numbers alone.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from localspec.errors import LocalspecError
from localspec.text.grammar import xml_form
from localspec.text.grammar.containers import MOST_COUNTED, array_rule, json_punctuation, object_rule
from localspec.text.grammar.lark import ANYTHING, UnenforceableError, either, literal
from localspec.text.grammar.notation import JSON, Notation
from localspec.text.grammar.numbers import with_exponent
from localspec.text.grammar.regex_syntax import MOST_REPEATS
from localspec.text.grammar.satisfiability import is_satisfiable
from localspec.text.grammar.shared import DEEPEST, SharedRules
from localspec.text.grammar.strings import BARE, looks_ahead, patterns_of
from localspec.text.parts import Schema
from localspec.text.schema import Branch, SchemaReader, SchemaTooLargeError
from localspec.text.validation import field_name, violation

# Keywords that no rule here expresses. Any that is neither among these nor read below is an annotation.
_UNSUPPORTED = ("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef")
_PLAIN_KEYWORDS = {"type", "enum", "const", "title", "description", "default", "$ref", "anyOf", "oneOf", "allOf"}
# llguidance compiles rules by recursion, and a long enough chain overflows its stack. Only these two form one.
_MOST_DEEP_CONTAINERS = 256
_MOST_TUPLE_ITEMS = 512
_MOST_PATTERNS = 6  # of one string
# The lexer makes states for each length that it passes, and under a pattern it searches through the later ones too.
# So a minLength or maxLength above these is left to validation.
_LONGEST, _LONGEST_WITH_PATTERN = 2048, 64
_LONGEST_CONSTANT = 65_536  # as JSON. The lexer makes a state for each byte that is forced, and it has 250,000.
_STEPS_PER_RULE = 100  # of the reader's budget


@dataclass(eq=False)
class _Value:
    """One place in the schema. Its rule is written last, when it is known which values can exist at all."""

    name: str
    schemas: Sequence[object]
    path: tuple[str, ...]
    depth: int
    is_parameter: bool  # of the XML form: a string is bare, and the closing tag follows
    choices: list["_Choice"] = field(default_factory=list)
    possible: bool = False


@dataclass(frozen=True)
class _Choice:
    """One alternative of a value's rule."""

    body: Callable[[], str]
    needs: Sequence[_Value] = ()
    has_enough: Callable[[], bool] = lambda: True  # of possible members, for minProperties

    @property
    def possible(self) -> bool:
        return all(value.possible for value in self.needs) and self.has_enough()


class SchemaGrammar:
    """Unless it is strict, whatever a grammar cannot express is ignored. `subject` names the schema in errors."""

    def __init__(
        self, shared: SharedRules, schema: Schema, subject: str, notation: Notation = JSON, *, strict: bool
    ) -> None:
        self._shared, self._rules, self._numbers = shared, shared.rules, shared.numbers
        self._subject, self._notation, self._strict = subject, notation, strict
        self._reader = SchemaReader(schema)
        self._values: dict[object, _Value] = {}
        self._unread: deque[_Value] = deque()
        self._deep_containers = self._tuple_items = 0
        self._in_order = False

    def answer(self) -> str | None:
        """Required properties keep the schema's order, as with OpenAI: authors put the reasoning before the result."""
        self._in_order = True
        return self._compile(self._json_choices)

    def arguments(self) -> str | None:
        """None if a schema that is not strict cannot be followed at all."""
        xml = self._notation.has_tagged_parameters

        def choices(value: _Value, branch: Branch) -> list[_Choice]:
            return self._object(value, branch, xml=xml) if "object" in branch.types else []

        return self._compile(choices)

    def _compile(self, root_choices: Callable[[_Value, Branch], list[_Choice]]) -> str | None:
        root = _Value(self._rules.new_name(), [self._reader.root], (), 0, False)
        try:
            root.choices = [choice for branch in self._branches(root) for choice in root_choices(root, branch)]
            while self._unread:
                self._read(self._unread.popleft())
        except SchemaTooLargeError as error:
            self._refuse((), str(error))
            return None
        values = [root, *self._values.values()][::-1]  # children mostly come first, so this takes few passes
        while sum(_update_possible(each) for each in values if not each.possible):
            pass
        if not root.possible:
            self._refuse(_impossible_within(root).path, "no value can obey it")
            return None
        for value in values:
            if value.possible:
                self._rules.define(value.name, " | ".join(choice.body() for choice in value.choices if choice.possible))
        return root.name

    def _refuse(self, path: Sequence[str], cause: str) -> None:
        if self._strict:
            place = f" at {field_name([*path[:8], *['...'] * (len(path) > 8)])}" if path else ""
            cause = " ".join(cause.splitlines())  # it may quote the schema
            raise LocalspecError(f"The schema of {self._subject} cannot be enforced{place}: {cause}. Simplify it.")

    @contextmanager
    def _if_enforceable(self, value: _Value) -> Iterator[None]:
        try:
            yield
        except UnenforceableError as error:
            self._refuse(value.path, f"it has {error}")

    def _value(self, schemas: Sequence[object], parent: _Value, step: str, *, xml: bool = False) -> _Value:
        schemas = [each for each in schemas if each not in (True, {})]
        depth = 0 if xml else min(parent.depth + 1, DEEPEST)
        if not (schemas or xml):
            return _Value(self._shared.any_value(self._notation, depth), (), (), depth, xml, possible=True)
        if (key := (tuple(map(id, schemas)), depth, xml)) not in self._values:
            self._reader.spend(_STEPS_PER_RULE)
            self._values[key] = _Value(self._rules.new_name(), schemas, (*parent.path[:9], step), depth, xml)
            self._unread.append(self._values[key])
        return self._values[key]

    def _branches(self, value: _Value, schemas: Sequence[object] | None = None) -> list[Branch]:
        branches = self._reader.branches(value.schemas if schemas is None else schemas)
        self._reader.spend(_STEPS_PER_RULE * len(branches[1:]))
        for branch in branches:
            for keyword in filter(branch.every, _UNSUPPORTED):
                self._refuse(value.path, f"it has the keyword {keyword}")
            for name in branch.unknown_types:
                self._refuse(value.path, f"its type {name[:40]!r} is not one of JSON's")
            for reference in branch.dangling:
                self._refuse(value.path, f"its $ref {reference[:80]} is not within the schema")
            if any(len(json.dumps(each)) > _LONGEST_CONSTANT for each in [*branch.keys, *(branch.values or ())]):
                self._refuse(value.path, f"it has a name or a constant of over {_LONGEST_CONSTANT:,} characters")
                return [Branch(())]
        return branches

    def _read(self, value: _Value) -> None:
        branches = self._branches(value)
        if value.depth == DEEPEST and any(each.parts and each.types & {"object", "array"} for each in branches):
            self._deep_containers += 1
            if self._deep_containers > _MOST_DEEP_CONTAINERS:
                cause = f"more than {_MOST_DEEP_CONTAINERS} of its objects and arrays are nested {DEEPEST} deep or more"
                self._refuse(value.path, cause)
                branches = [Branch(())]
        types = frozenset().union(*(branch.types for branch in branches))
        for branch in branches:
            if value.is_parameter:
                value.choices += self._xml_choices(value, branch, types)
            else:
                value.choices += self._json_choices(value, branch)

    def _constants(self, branch: Branch) -> list[Any]:
        nulls = [None] * (branch.nullable and not self._strict)
        if branch.values is None:
            return [True, False] * ("boolean" in branch.types) + ([None] if "null" in branch.types else nulls)
        if all(part.keys() <= _PLAIN_KEYWORDS for part in branch.parts):
            return branch.values + nulls
        self._reader.spend(_STEPS_PER_RULE * len(branch.values))
        return [each for each in branch.values if not violation(self._reader.root, each, [*branch.parts])] + nulls

    def _json_choices(self, value: _Value, branch: Branch) -> list[_Choice]:
        choices = self._fixed([*map(self._notation.constant, self._constants(branch))])
        if branch.values is None and "string" in branch.types and (text := self._string(value, branch, xml=False)):
            choices.append(_Choice(partial(self._notation.string, self._rules, text)))
        return choices + self._open_ended(value, branch)

    def _xml_choices(self, value: _Value, branch: Branch, all_types: frozenset[str]) -> list[_Choice]:
        texts = [
            each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in self._constants(branch)
        ]
        choices = self._fixed([literal(text + xml_form.VALUE_END) for text in texts])
        if branch.values is None and "string" in branch.types and (text := self._string(value, branch, xml=True)):
            choices.append(_Choice(partial(xml_form.bare_string, self._rules, text, all_types)))

        def closed(choice: _Choice) -> _Choice:
            return replace(choice, body=lambda: f"{choice.body()} {literal(xml_form.VALUE_END)}")

        return choices + list(map(closed, self._open_ended(value, branch)))

    def _fixed(self, terminals: list[str]) -> list[_Choice]:
        return [_Choice(lambda: self._rules.terminal(" | ".join(terminals)))] if terminals else []

    def _open_ended(self, value: _Value, branch: Branch) -> list[_Choice]:
        """Numbers, objects and arrays."""
        choices: list[_Choice] = []
        types = branch.types if branch.values is None else frozenset()
        if "integer" in types:
            kind = "number" if "number" in types else "integer"
            body, possible = self._numbers.rule(kind, Branch(())), True
            with self._if_enforceable(value):
                bounded = self._numbers.rule(kind, branch)
                body, possible = bounded, is_satisfiable(bounded)
            choices += [_Choice(lambda: self._rules.rule(body))] * possible
            choices += self._fixed([exponent]) if kind == "number" and (exponent := with_exponent(branch)) else []
        if "object" in types:
            choices += self._object(value, branch)
        if "array" in types:
            choices += self._array(value, branch)
        return choices

    def _string(self, value: _Value, branch: Branch, *, xml: bool) -> str | None:
        """None if no string obeys the branch."""
        strings, writable = (BARE, xml_form.without_end) if xml else (self._notation.strings, self._notation.writable)
        limits: list[str] = []
        patterns = list(dict.fromkeys(patterns_of(branch, strict=self._strict)))
        if len(patterns) > _MOST_PATTERNS:
            self._refuse(value.path, f"it has more than {_MOST_PATTERNS} patterns")
            patterns = []
        low, high = branch.bounds("Length")
        if high is not None and high < low:
            return None
        longest = _LONGEST_WITH_PATTERN if patterns else _LONGEST
        low, high = min(low, longest), None if high is None or high > longest else high
        makers = [partial(strings.matching, pattern) for pattern in patterns]
        for make in makers + [partial(strings.of_length, low, high)] * (low > 0 or high is not None):
            with self._if_enforceable(value):
                tighter = [*limits, f"({make()})"]
                text = " & ".join(tighter)
                if not is_satisfiable(writable(text)):
                    return None
                limits = tighter
        return " & ".join(limits) or (ANYTHING if xml else self._notation.any_text)

    def _array(self, value: _Value, branch: Branch) -> list[_Choice]:
        low, high = branch.bounds("Items")
        self._tuple_items += branch.tuple_length
        if low > MOST_REPEATS or (branch.tuple_length and self._tuple_items > _MOST_TUPLE_ITEMS):
            self._refuse(value.path, "it asks for too many items")
            return self._array(value, Branch(()))
        if high is not None and high < low:
            return []
        items = [self._value(branch.item(at), value, str(at)) for at in range(branch.tuple_length + 1)]

        def body() -> str:
            limits = [high, *(at for at, each in enumerate(items) if not each.possible)]
            most = min((limit for limit in limits if limit is not None and limit <= MOST_REPEATS), default=None)
            leading, item = [each.name for each in items[:-1][:most]], items[-1].name
            marks = json_punctuation(self._rules, "[]", value.depth)
            return array_rule(self._rules, marks, leading, item, low, most)

        return [_Choice(body, items[:low])]

    def _object(self, value: _Value, branch: Branch, *, xml: bool = False) -> list[_Choice]:
        names = branch.every("propertyNames")
        name_branches = [each for each in self._branches(value, names) if "string" in each.types]
        listed = [key for each in name_branches for key in each.values or () if isinstance(key, str)]
        members: dict[str, _Value] = {}
        for key in dict.fromkeys([*branch.keys, *listed]):
            if xml and not xml_form.can_write(key):
                self._refuse([key], "its name cannot stand in this model's <parameter=NAME>")
            else:
                banned = names and violation(self._reader.root, key, names)
                members[key] = self._value([False] if banned else branch.member(key), value, key, xml=xml)
        required = [key for key in members if key in branch.required]

        # In the XML form an unknown name is a model's slip, unless the schema invites it.
        invited = bool(branch.key_patterns or branch.other_member(None) or not branch.every("properties"))
        others: list[tuple[str, _Value]] = []
        if invited or not xml:
            allowed = [self._string(value, each, xml=xml) for each in name_branches if each.values is None]
            for key, pattern in self._other_keys(value, branch, [*members], [*filter(None, allowed)], xml=xml):
                others.append((key, self._value(branch.other_member(pattern), value, "*", xml=xml)))

        low, high = branch.bounds("Properties")
        if low > MOST_COUNTED:
            self._refuse(value.path, f"it has a minProperties above {MOST_COUNTED:,}")
            low = 0
        if high is not None and high < max(low, len(required)):
            return []
        count = (max(0, low - len(required)), None if high is None or high > MOST_COUNTED else high - len(required))

        key_of = xml_form.key if xml else self._notation.key
        declared_key = xml_form.declared_key if xml else self._notation.declared_key

        def member(key: str, each: _Value) -> str:
            return f"{self._rules.terminal(key)} {each.name}"

        def body() -> str:
            declared = {key: member(declared_key(key), each) for key, each in members.items() if each.possible}
            return object_rule(
                self._rules,
                xml_form.MARKS if xml else json_punctuation(self._rules, "{}", value.depth),
                [declared.pop(key) for key in required],
                [*declared.values()],
                [member(key_of(key), each) for key, each in others if each.possible],
                count=count,
                in_order=self._in_order,
                others_first=invited,
            )

        def has_enough() -> bool:
            return any(each.possible for _, each in others) or sum(each.possible for each in members.values()) >= low

        return [_Choice(body, [members[key] for key in required], has_enough)]

    def _other_keys(
        self, value: _Value, branch: Branch, declared: list[str], allowed: list[str], *, xml: bool
    ) -> Iterator[tuple[str, str | None]]:
        """A terminal of undeclared keys for each of patternProperties, and one for the keys that match none."""
        patterns: dict[str | None, str] = {}
        strings, writable = (BARE, f"/{xml_form.KEY}/") if xml else (self._notation.strings, self._notation.plain_key)
        for pattern in branch.key_patterns:
            with self._if_enforceable(value):
                if self._strict or not looks_ahead(pattern):
                    terminal = strings.matching(pattern)
                    patterns |= {pattern: terminal} if is_satisfiable(terminal) else {}
                    continue
            yield writable, pattern  # it is ignored, so any key may be one of its own
        self._reader.spend(len(patterns) ** 2 * _STEPS_PER_RULE)
        for own in [*patterns, None] if allowed else ():
            if own is None and not branch.parts:
                yield writable if xml else self._notation.any_key, None
            elif not any(schema is False for schema in branch.other_member(own)):
                excluded = [*map(strings.exactly, declared), *(each for key, each in patterns.items() if key != own)]
                key = f"{writable} & {either(allowed)} & {patterns.get(own, writable)} & ~{either(excluded)}"
                with self._if_enforceable(value):
                    if is_satisfiable(key):
                        yield key, own


def _update_possible(value: _Value) -> bool:
    value.possible = any(choice.possible for choice in value.choices)
    return value.possible


def _impossible_within(value: _Value) -> _Value:
    """The innermost required value that nothing can satisfy."""
    seen = {value}
    while inner := [need for each in value.choices for need in each.needs if not need.possible and need not in seen]:
        seen.add(value := inner[0])
    return value
