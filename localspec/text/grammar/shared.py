"""What the schemas of one grammar have in common."""

from localspec.text.grammar.containers import array_rule, json_punctuation, object_rule
from localspec.text.grammar.lark import Rules
from localspec.text.grammar.notation import Notation
from localspec.text.grammar.numbers import Numbers, with_exponent
from localspec.text.schema import Branch

DEEPEST = 8  # each level has its own indentation, and so its own rules, down to this one


class SharedRules:
    def __init__(self) -> None:
        self.rules, self.numbers = Rules(), Numbers()
        self._any_values: dict[tuple[Notation, int], str] = {}

    def any_value(self, notation: Notation, depth: int) -> str:
        """The rule of any JSON value."""
        if (notation, depth) not in self._any_values:
            rules, anything = self.rules, Branch(())
            self._any_values[notation, depth] = name = rules.new_name()
            inner = self.any_value(notation, min(depth + 1, DEEPEST))
            member = f"{rules.terminal(notation.key(notation.any_key))} {inner}"
            braces, brackets = (json_punctuation(rules, each, depth) for each in ("{}", "[]"))
            ways = [
                rules.terminal('"true" | "false" | "null"'),
                notation.string(rules, notation.any_text),
                rules.terminal(f"{self.numbers.rule('number', anything)} | {with_exponent(anything)}"),
                object_rule(rules, braces, [], [], [member], count=(0, None), in_order=False, others_first=True),
                array_rule(rules, brackets, [], inner, 0, None),
            ]
            rules.define(name, " | ".join(ways))
        return self._any_values[notation, depth]
