"""Plays a model of each format through the engine's text side, without weights."""

import re
from functools import cache
from pathlib import Path

import numpy as np
from text.vocabularies import byte_level_keys, metadata_of

from localspec.engine.output import Output
from localspec.engine.prompts import Prompter
from localspec.engine.requests import Chat, Render, Request
from localspec.speculation.drafter import VerifyResult
from localspec.text.reader import joined
from localspec.text.tokenizer.tokenizer import Tokenizer
from localspec.text.tokenizer.vocabulary import TokenType

NAMES = ["harmony", "gemma4", "mistral", "granite"]
TEMPLATES = {name: Path(__file__).with_name(f"{name}.jinja").read_text() for name in NAMES}
SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|</s>')
QUESTION = [{"role": "user", "content": "Hi"}]


class Player:
    def __init__(self, template):
        keys = byte_level_keys(chat_template=template)
        special = sorted({*SPECIAL.findall("".join(TEMPLATES.values())), "<|constrain|>", "<|return|>"})
        # As converters label them.
        kinds = [TokenType.USER_DEFINED if tag in ('<|"|>', "<channel|>") else TokenType.CONTROL for tag in special]
        keys |= {"tokens": keys["tokens"] + special, "token_type": keys["token_type"] + [*map(int, kinds)]}
        metadata = metadata_of(**keys)
        self.tokenizer = Tokenizer(metadata)
        self.prompter = Prompter(metadata, self.tokenizer, 1 << 16, len(keys["tokens"]))
        self._pieces = [*map(self.prompter.piece, range(len(keys["tokens"])))]

    def render(self, messages=QUESTION, **options):
        return self.prompter.answer(Render(Chat(messages, **options)))

    def play(self, script, *, stop=(), schema=None, grammar=None, **options):
        """The reply's text and parts, or None if the grammar forbids the script. Forced tokens come in between.

        The script is ASCII. After it the model ends its reply.
        """
        prompt = self.prompter.prepare(Request(Chat(QUESTION, **options), stop=stop, schema=schema, grammar=grammar))
        end_ids, constraints = self.tokenizer.vocabulary.stop_ids, prompt.constraints
        output, rounds = Output(prompt.reader, self.prompter.piece, end_ids, None), []
        rest = script
        while not output.finish_reason:
            forced, matcher = constraints.forced, constraints.grammar
            tokens = forced[:1] or self._encode(rest)[:3] or [min(end_ids)]
            if matcher and not (tokens := self._allowed(matcher, rest)):
                return None
            was_forced, empty = bool(forced), np.empty((0, 0))
            result = VerifyResult(tokens, [0.0] * len(tokens), empty, empty, 0.0, 0, [])
            taken, _, read = output.take(result, constraints, 1000)
            rounds.append(read())
            if not was_forced:
                rest = rest.removeprefix(b"".join(map(self.prompter.piece, taken)).decode())
        parts = joined(part for each in rounds for part in each.parts)
        return "".join(each.text for each in rounds), [(part.kind, part.text) for part in parts]

    def _encode(self, text):
        return self.tokenizer.encode(text, add_special=False, parse_special=True)

    def _allowed(self, matcher, text):
        """The longest token that starts the text and that the mask allows, as a list."""
        allowed = np.flatnonzero(np.unpackbits(matcher.masks([])[0].view(np.uint8), bitorder="little")).tolist()
        if not text:
            return [token for token in allowed if token in self.tokenizer.vocabulary.stop_ids][:1]
        fitting = [token for token in allowed if self._pieces[token] and text.encode().startswith(self._pieces[token])]
        return sorted(fitting, key=lambda token: len(self._pieces[token]))[-1:]


@cache
def player_of(name):
    return Player(TEMPLATES[name])
