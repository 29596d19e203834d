"""Plays a model under a grammar: it writes a given text, or whatever the masks allow."""

import json

import numpy as np
from text.forms import FORMATS
from text.vocabularies import metadata_of

from localspec.text.grammar.answer import answer_grammar
from localspec.text.grammar.matcher import GrammarCompiler
from localspec.text.reader import joined
from localspec.text.tokenizer.tokenizer import Tokenizer

# What a careless model would write at any point.
TEMPTATIONS = ["\n</parameter>\n<", "</parameter>\n<", "</parameter><parameter=x>", "/function>\n</tool_call>", ">\n"]
TEMPTATIONS += [
    '"',
    '"',
    '":',
    "]",
    "}",
    ",",
    "null",
    "12",
    "/",
    "@",
    ".",
    "[]",
    "\\n",
    "a",
    '"a":',
    "parameter=a>\n",
    'm/z"',
    "m/z\n</parameter>\n<",
    '<|"|>',
    'm/z<|"|>',
    "a:",
]


def read_call(form, tool, text):
    """Its arguments, or None unless it is whole."""
    parts = joined(FORMATS[form].parser([tool]).push(text))
    return json.loads(parts[1].text) if [part.kind for part in parts] == ["call", "arguments", "call_end"] else None


class Walker:
    def __init__(self, keys):
        self.tokenizer = Tokenizer(metadata_of(**keys))
        self.vocabulary = self.tokenizer.vocabulary
        self.compiler = GrammarCompiler(self.tokenizer, self._piece, len(self.vocabulary) + 40)
        self._ids = {self._piece(token): token for token in range(len(self.vocabulary))}

    def _piece(self, token):
        return self.vocabulary.piece(token) if token < len(self.vocabulary) else b""

    def matcher(self, schema=None, form="xml", tools=(), choice="required"):
        return self.compiler.compile(
            answer_grammar(schema, FORMATS[form], tools, choice, parallel=False, after="prompt")
        )

    def allowed(self, mask):
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))

    def walk(self, matcher, seed, tempted=0.0, most=3000):
        """The ids, or None if there would be more than `most`."""
        generator, ids = np.random.default_rng(seed), []
        while len(ids) < most:
            if generator.random() < tempted:
                earlier = b"".join(map(self._piece, ids[generator.integers(len(ids) + 1) :][:6]))
                text = earlier if generator.random() < 0.2 else generator.choice(TEMPTATIONS).encode()
                ids += self._write(matcher, text)
            token = int(generator.choice(self.allowed(matcher.masks([])[0])))
            if token in self.vocabulary.stop_ids:
                return ids
            matcher.take(token)
            ids.append(token)
        return None

    def accepts(self, matcher, text):
        written = b"".join(map(self._piece, self._write(matcher, text.encode())))
        return written == text.encode() and min(self.vocabulary.stop_ids) in self.allowed(matcher.masks([])[0])

    def _write(self, matcher, text):
        """As much of the text as the masks allow, each time with the longest token."""
        ids = []
        while text:
            mask = matcher.masks([])[0]
            tokens = (self._ids.get(text[:end]) for end in range(min(len(text), 32), 0, -1))
            token = next((each for each in tokens if each is not None and mask[each >> 5] >> (each & 31) & 1), None)
            if token is None:
                break
            matcher.take(token)
            ids.append(token)
            text = text[len(self._piece(token)) :]
        return ids
