"""Writes random data in the many ways that people write JSON, TOML and YAML. Every comment is numbered."""

import itertools
import json

WORDS = [
    "a",
    "no",
    "1:30",
    "é 日本 🦙",
    "a # b",
    "// c /* d",
    'q"r',
    "x, ]}",
    "[t]\nk = 1\n",
    "http://h/?a=1",
    "",
    "w " * 90,
]


def random_value(rng, depth=0):
    match rng.randrange(6 if depth < 2 else 4):
        case 4:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        case 5:
            return their_keys(rng, depth + 1)
    return rng.choice([*WORDS, 7, 2**62, -1.5, True])


def their_keys(rng, depth=0):
    return {key: random_value(rng, depth) for key in rng.sample(["x", "y", "a.b", "ü", "k k"], rng.randrange(3))}


def near(rng, ours):
    """A user's data: some of our keys, with our values or others, among keys of their own."""
    if isinstance(ours, dict):
        kept = {key: value if key == "id" else near(rng, value) for key, value in ours.items()}
        items = [*their_keys(rng).items(), *(item for item in kept.items() if item[0] == "id" or rng.random() < 0.75)]
        return dict(rng.sample(items, len(items)))
    if isinstance(ours, list) and isinstance(ours[0], dict):
        entries = [near(rng, each) for each in [*ours, {"id": "theirs"}] if rng.random() < 0.7]
        return rng.sample(entries, len(entries))
    return rng.choice([ours, rng.choice(WORDS), 3])


class Writer:
    def __init__(self, rng):
        self.rng, self._numbers = rng, itertools.count()

    def maybe(self, text, chance=0.3):
        return text if self.rng.random() < chance else ""

    def comment(self, opening=" #", closing=""):
        return self.maybe(f"{opening} note{next(self._numbers)}. \"[, {{ '&*{closing}")

    def bracketed(self, brackets, items, indent, comment):
        """On one line, or on several with comments and perhaps a trailing comma."""
        if self.rng.random() < 0.5:
            return brackets[0] + self.maybe(" ") + ", ".join(items) + self.maybe(" ") + brackets[1]
        commas = ["," * (len(items) > 1)] * (len(items) - 1) + [self.maybe(",")]
        lines = [f"{indent} {item}{comma}{comment()}" for item, comma in zip(items, commas, strict=False)]
        return "\n".join([brackets[0] + comment(), *lines, *filter(None, [comment()]), indent + brackets[1]])


class Json(Writer):
    def document(self, data):
        self._step = self.rng.choice(["  ", "    ", "\t", ""])
        return f"{self._comment()}\n{self._value(data, '')}{self._comment()}\n"

    def _comment(self):
        return self.rng.choice([self.comment(" //"), self.comment(" /*", "\n*/"), self.comment("/*", "*/")])

    def _value(self, value, indent):
        inner = indent + self._step
        if isinstance(value, dict):
            items = [
                self.maybe(f"{json.dumps(key)}: {{}}, ", 0.05)  # a duplicate, which the next overrides
                + f"{self._value(key, '')}:{self.comment('/*', '*/')} {self._value(each, inner)}"
                for key, each in value.items()
            ]
            return self.bracketed("{}", items, indent, self._comment)
        if isinstance(value, list):
            return self.bracketed("[]", [self._value(each, inner) for each in value], indent, self._comment)
        return json.dumps(value, ensure_ascii=self.rng.random() < 0.3)


class Toml(Writer):
    def document(self, data):
        self._sections = []
        root = self._lines(data, (), ())
        self.rng.shuffle(self._sections)
        self.rng.shuffle(root)
        return "".join(f"{line}{self.comment()}\n" for line in ["", *root, *itertools.chain(*self._sections)])

    def _key(self, path):
        parts = (
            self.rng.choice([f'"{key}"', f"'{key}'", *[key] * 4 * (key.isascii() and key.isidentifier())])
            for key in path
        )
        return self.rng.choice([".", ".", " . "]).join(parts)

    def _lines(self, table, header, dotted):
        lines = []
        for key, value in table.items():
            path, style = (*header, *dotted, key), self.rng.choice(["header", "header", "dotted", "inline"])
            if isinstance(value, dict) and style == "header":
                body = self._lines(value, path, ())
                if body or not value or self.rng.random() < 0.3:  # else its sub-tables imply it
                    self._sections.append(["", f"[{self._key(path)}]", *self.rng.sample(body, len(body))])
            elif isinstance(value, dict) and style == "dotted" and (inner := self._dotted(value, (*dotted, key))):
                lines += inner
            elif isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
                self._sections.append(
                    [line for each in value for line in [f"[[{self._key(path)}]]", *self._dotted(each, ())]]
                )
            else:
                lines.append(f"{self.maybe('  ')}{self._key((*dotted, key))} = {self._value(value)}")
        return lines

    def _dotted(self, table, path):
        return [
            line
            for key, value in table.items()
            for line in (
                self._dotted(value, (*path, key))
                if value and isinstance(value, dict) and self.rng.random() < 0.5
                else [f"{self._key((*path, key))}={self._value(value)}"]
            )
        ]

    def _value(self, value):
        if isinstance(value, dict):
            return "{" + ", ".join(self._dotted(value, ())) + "}"
        if isinstance(value, list):
            return self.bracketed("[]", [self._value(each) for each in value], "", self.comment)
        if isinstance(value, str) and self.rng.random() < 0.5:
            return self.rng.choice([f"'''\n{value}'''", f'"""{value}"""'])
        return json.dumps(value, ensure_ascii=False)


class Yaml(Writer):
    """Anchors may stand on any value. Aliases and merge keys lead both into our keys and out of them."""

    def document(self, data):
        self._step, self._anchors, self._shared = " " * self.rng.choice([2, 3, 4]), [], []
        body = self._block(data, "") if data and self.rng.random() < 0.85 else [self._flow(data)]
        users = [
            f"{self.rng.choice(['*{}', '{{<<: *{}}}'][: 1 + is_table]).format(name)}"
            for name, is_table in self._anchors * 2
        ]
        if body[0][0] not in "[{":
            entry = "- {}: {}" if isinstance(data, list) else "{}: {}"
            shared = [entry.format(f"shared{at}", each) for at, each in enumerate(self._shared)]
            body = [
                *shared,
                *body,
                *(entry.format(f"user{at}", each) for at, each in enumerate(users) if self.maybe("y", 0.6)),
            ]
        elif self._shared:
            return self.document(data)
        opening = self.rng.choice(["", "", "---\n", "%YAML 1.1\n---\n"])
        return f"{self.comment('#')}\n{opening}" + "\n".join(body) + "\n" + self.maybe("...\n", 0.1)

    def _share(self, value):
        self._shared.append(f"&s{(number := next(self._numbers))} {self._flow(value)}")
        return f"*s{number}"

    def _block(self, value, indent):
        if isinstance(value, list):
            return [line for each in value for line in self._entry("-", each, indent)]
        items, lines = list(value.items()), []
        if inherited := self.maybe(self.rng.randint(1, len(items)), 0.2):
            sources = self._share(dict(items[:inherited]))
            lines, items = [f"{indent}<<: {self.rng.choice([sources, f'[{sources}, {{x: 0}}]'])}"], items[inherited:]
        return lines + [line for key, each in items for line in self._entry(f"{key}:", each, indent)]

    def _entry(self, head, value, indent):
        if self.rng.random() < 0.1:
            return [f"{indent}{head} {self._share(value)}{self.comment()}"]
        anchor = self.maybe(f" &a{next(self._numbers)}", 0.2)
        if value and isinstance(value, dict | list) and self.rng.random() < 0.75:
            level = isinstance(value, list) and head != "-" and self.rng.random() < 0.5
            lines = self._block(value, inner := indent if level else indent + self._step)
            if head == "-" and not anchor and self.rng.random() < 0.8:
                lines[0] = f"{indent}-{lines[0][len(indent) + 1 :]}"
            else:
                lines.insert(0, f"{indent}{head}{anchor}{self.comment()}")
            lines += filter(None, [self.comment(inner + "#")])
        elif isinstance(value, str) and value and self.rng.random() < 0.3:
            style = self.rng.choice(["|", "|-", "|+", ">", ">-"])
            lines = [
                f"{indent}{head}{anchor} {style}{self.comment()}",
                *(f"{indent}  {each}" for each in value.split("\n")),
            ]
        elif value == "":
            lines = [f"{indent}{head}{anchor}{self.comment()}"]
        else:
            lines = [f"{indent}{head}{anchor} {self._flow(value, indent + ' ')}{self.comment()}"]
        if anchor:
            self._anchors.append((anchor[2:], isinstance(value, dict)))
        return lines

    def _flow(self, value, indent=" "):
        if isinstance(value, dict):
            items = [f"{key}: {self._flow(each, indent)}" for key, each in value.items()]
            return self.bracketed("{}", items, indent, self.comment)
        if isinstance(value, list):
            return self.bracketed("[]", [self._flow(each, indent) for each in value], indent, self.comment)
        if value in ("a", "no", "1:30"):
            return self.rng.choice([value, f"'{value}'"])
        return json.dumps(value, ensure_ascii=False)
