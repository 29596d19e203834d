"""Seeded replies of each format's tags in any order, cut at random."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from text.formats.player import NAMES
from text.forms import FORMATS, call_text

from localspec.text.alignment import TokenAligner
from localspec.text.parts import Token, Tool
from localspec.text.reader import ReplyReader, joined
from localspec.text.thinking import Phase

TOOL = Tool("write", "", {"properties": {"count": {"type": "integer"}}})
WORDS = [" so ", "\n", "END", "EN", "é", "{", "}", "[", "]", ",", ":", '"', "<", "<|"]
HEADERS = ["<|channel|>final<|message|>", "<|message|>", " to=functions.write"]


def replies(name, count):
    """Each is a maker of readers, and the reply's bytes in rounds."""
    form = FORMATS[name]
    calls = [call_text(name, "write", {"count": each}) for each in (1, "a", [{"b": "é"}])]
    tags = [*sorted(form.tags), *calls, calls[0][:-3], calls[1][:-16], *HEADERS * (name == "harmony")]
    tags += [form.thinking.open, form.thinking.close] * 3 if form.thinking else []
    for seed in range(count):
        rng = random.Random(seed)
        stop = rng.sample(["END", "é{", "]E"], rng.randrange(3))
        parser = partial(form.parser, [replace(TOOL, strict=rng.random() < 0.3)])
        phase = rng.choice(list(Phase)) if form.thinking else Phase.ANSWER
        rest, rounds = "".join(rng.choice(rng.choice([WORDS, tags])) for _ in range(12)).encode(), []
        while rest:
            rounds.append(rest[: (length := rng.choice([1, 2, 5, 12]))])
            rest = rest[length:]
        yield partial(ReplyReader, stop, phase, parser, new_splitter=form.new_splitter), rounds


@pytest.mark.parametrize("name", NAMES)
def test_any_cut_gives_the_whole_parse_and_content_keeps_its_tokens(name):
    def read(reader, pieces, cut_off):
        aligner, text, parts = TokenAligner(), "", []
        for index, piece in enumerate(pieces):
            aligner.add(Token(index, piece, 0.0, "answer", ()))
            new_text, new_parts = reader.push(piece)
            text, parts = text + new_text, parts + aligner.align(new_parts, final=False)
        last_text, last_parts = reader.finish(cut_off=cut_off)
        parts = joined(parts + aligner.align(last_parts, final=True))
        for part in parts:
            assert b"".join(token.piece for token in part.tokens).decode() == part.text * (part.kind == "content")
        return text + last_text, parts

    kinds = Counter()
    for seed, (new_reader, rounds) in enumerate(replies(name, 500)):
        whole = read(reader := new_reader(), [b"".join(rounds)], seed % 2)
        assert read(new_reader(), rounds, seed % 2) == whole, seed
        assert reader.stop_string or whole[0].encode() == b"".join(rounds), seed
        kinds.update(part.kind for part in whole[1])
    assert min(kinds["content"], kinds["call_end"]) > 50


@pytest.mark.parametrize("name", NAMES)
def test_bytes_that_are_said_not_to_turn_a_reply_never_do(name):
    seen = Counter()
    for seed, (new_reader, rounds) in enumerate(replies(name, 500)):
        reader = new_reader(one_call=seed % 2)
        for pieces in rounds:
            said, was_thinking = reader.may_turn(pieces), reader.thinking.phase == Phase.THINKING
            for byte in pieces:
                reader.push(bytes([byte]))
                assert said or not (reader.is_over or was_thinking != (reader.thinking.phase == Phase.THINKING)), seed
            seen[said] += 1
            if reader.is_over:
                break
    assert seen[False] > seen[True] > 100
