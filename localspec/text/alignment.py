"""Aligns tokens with each piece of content, so that logprobs describe exactly that text."""

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from localspec.text.parts import Part, Token


class TokenAligner:
    """Content waits until its last token is whole. A token that a stop string or a tag cuts is trimmed."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._size = 0  # all offsets here are in the reply's bytes
        self._characters = [0]  # where each starts, and where the last ends
        self._tokens: deque[tuple[int, Token]] = deque()  # with their ends
        self._held = Part("content")

    def add(self, token: Token) -> None:
        for byte in token.piece:
            self._size += 1
            self._add_characters(self._decoder.decode(bytes([byte])))
        if token.piece:
            self._tokens.append((self._size, token))

    def align(self, parts: Iterable[Part], *, final: bool) -> list[Part]:
        if final:
            self._add_characters(self._decoder.decode(b"", final=True))
        aligned = []
        for part in parts:
            if part.kind != "content" or part.start != self._held.start + len(self._held.text):
                aligned += self._release(len(self._held.text))
            if part.kind != "content":
                aligned.append(part)
            else:
                self._held = replace(part, text=self._held.text + part.text, start=part.start - len(self._held.text))
        return aligned + self._release(len(self._held.text) if final else self._whole_tokens())

    def _add_characters(self, decoded: str) -> None:
        """A byte gives several characters only after invalid ones, and then each but the first stands for one byte."""
        end = self._size - len(self._decoder.getstate()[0])
        self._characters += range(end - len(decoded) + 1, end + 1)

    def _whole_tokens(self) -> int:
        """The length of the longest prefix of the held text that ends on a token boundary."""
        first = self._held.start
        ends = self._characters[first : first + len(self._held.text) + 1]
        for end, _ in reversed(self._tokens) if self._held.text else ():
            if end <= ends[0]:
                break
            if end <= ends[-1] and ends[count := bisect_left(ends, end)] == end:
                return count
        return 0

    def _release(self, count: int) -> list[Part]:
        if not count:
            return []
        held, self._held = self._held, Part("content", self._held.text[count:], self._held.start + count)
        low, high = self._characters[held.start], self._characters[held.start + count]
        tokens = []
        while self._tokens:
            end, token = self._tokens[0]
            start = end - len(token.piece)
            if piece := token.piece[max(0, low - start) : max(0, high - start)]:
                tokens.append(replace(token, piece=piece))
            if end > high:
                break
            self._tokens.popleft()
        return [Part("content", held.text[:count], held.start, tuple(tokens))]
