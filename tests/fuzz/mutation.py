"""Seeded changes to an input: to its bytes, or to its JSON as a tree."""

import json

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, -(2**63), 10**400, 0.5, 5e-324, 1e39, 1e308]
TEXTS = [
    "",
    " ",
    "\0",
    "\n",
    "a\nb\nc",
    "\ud83d",
    "é😀",
    "/",
    "..",
    "#",
    "(",
    "\\",
    '"',
    "a" * 2000,
    "9" * 5000,
    "[" * 990,
]
_VALUES = [None, True, False, [], {}, [[]], [None], [{}], {"": {}}, float("nan"), float("inf"), *NUMBERS, *TEXTS]
_MOST_MEMBERS = 40  # the rest of a longer list is more of the same


class Mutator:
    def __init__(self, module):
        self.seeds = module.seeds()
        self.is_json = getattr(module, "IS_JSON", False)
        trees = [json.loads(seed) for seed in self.seeds] if self.is_json else []
        self._members = [(key, json.dumps(holder[key])) for tree in trees for holder, key in _places(tree)]

    def mutated(self, data, rng):
        return self._tree(data, rng) if self.is_json else self._bytes(data, rng)

    def extremes(self):
        """Each seed with one number or text at a time made extreme, which chance would take long to go through."""
        for tree in map(json.loads, self.seeds if self.is_json else ()):
            for holder, key in _places(tree):
                usual = holder[key]
                for holder[key] in {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(usual), ()):
                    yield json.dumps(tree).encode()
                holder[key] = usual

    def _bytes(self, data, rng):
        data = bytearray(data)
        for _ in range(rng.choice([1, 1, 1, 4])):
            at, other = rng.randrange(len(data) + 1), rng.choice(self.seeds)
            spliced = other[rng.randrange(len(other) + 1) :][: rng.randrange(32)]
            length, new = rng.choice([(1, rng.randbytes(1)), (1, b"\0"), (4, b"\xff" * 4), (0, spliced), (8, b"")])
            data[at : at + length] = new
        return bytes(data)

    def _tree(self, data, rng):
        tree = json.loads(data or rng.choice(self.seeds))
        for _ in range(rng.choice([1, 1, 2, 3])):
            holder, key = _some_place(tree, rng)
            known_key, known = rng.choice(self._members)
            value = json.loads(rng.choice([known, json.dumps(rng.choice(_VALUES)), json.dumps(holder[key])]))
            match rng.randrange(6):
                case 0 if holder is not tree:
                    del holder[key]
                case 1 if isinstance(holder, dict):
                    holder[str(known_key)] = json.loads(known)
                case 1:
                    holder.insert(key, value)
                case 2 if isinstance(holder, dict) and holder is not tree:
                    holder[rng.choice(TEXTS)] = holder.pop(key)
                case 3 | 4 if type(holder[key]) in (int, float, str):
                    holder[key] = rng.choice(TEXTS if isinstance(holder[key], str) else NUMBERS)
                case _:
                    holder[key] = value
        return json.dumps(tree).encode()


def _keys(node):
    return list(node) if isinstance(node, dict) else range(len(node) if isinstance(node, list) else 0)


def _places(node):
    for key in _keys(node)[:_MOST_MEMBERS]:
        yield node, key
        yield from _places(node[key])


def _some_place(node, rng):
    """By a walk from the root, so that a long list does not draw all the changes."""
    key = rng.choice(_keys(node))
    return _some_place(node[key], rng) if _keys(node[key]) and rng.random() < 0.9 else (node, key)


class Choices:
    """Reads bytes as a run of decisions. Zeros, and the end of the bytes, choose what is ordinary."""

    def __init__(self, data):
        self._bytes = iter(data)

    def pick(self, *options):
        return options[next(self._bytes, 0) % len(options)]

    def one_in(self, count):
        return next(self._bytes, 0) % count == count - 1
