"""What the schemas of one grammar have in common."""

from localspec.text.grammar.containers import array_rule, json_punctuation, object_rule
from localspec.text.grammar.lark import Rules
from localspec.text.grammar.numbers import Numbers, with_exponent
from localspec.text.grammar.strings import IN_JSON, json_key, json_string
from localspec.text.schema import Branch

DEEPEST = 8  # each level has its own indentation, and so its own rules, down to this one


class SharedRules:
    def __init__(self) -> None:
        self.rules, self.numbers = Rules(), Numbers()
        self._any_values: dict[int, str] = {}

    def any_value(self, depth: int) -> str:
        """The rule of any JSON value."""
        if depth not in self._any_values:
            rules, anything = self.rules, Branch(())
            self._any_values[depth] = name = rules.new_name()
            inner, text = self.any_value(min(depth + 1, DEEPEST)), IN_JSON.of_length(0, None)
            member = f"{rules.terminal(json_key(text))} {inner}"
            braces, brackets = (json_punctuation(rules, each, depth) for each in ("{}", "[]"))
            ways = [
                rules.terminal(f'"true" | "false" | "null" | {json_string(text)}'),
                rules.terminal(f"{self.numbers.rule('number', anything)} | {with_exponent(anything)}"),
                object_rule(rules, braces, [], [], [member], count=(0, None), in_order=False, others_first=True),
                array_rule(rules, brackets, [], inner, 0, None),
            ]
            rules.define(name, " | ".join(ways))
        return self._any_values[depth]
