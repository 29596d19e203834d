"""Builds a reply from the engine's events, and attributes each character to a drafter or the target."""

import asyncio
import codecs
import copy
import time
from collections import deque
from dataclasses import replace
from itertools import groupby
from typing import Literal

from localspec.conversations.records import Origins, Question, Reply
from localspec.conversations.totals import Totals
from localspec.engine.events import Part, Progress, Round, Started, Swapped
from localspec.engine.worker.messages import Queued
from localspec.text.parts import THINK_CLOSE, THINK_OPEN
from localspec.tui.client import FinishReason, Update
from localspec.tui.figures import Figures

Wait = Literal["unanswered", "queued", "swapped"]

_NOTICEABLE_SECONDS = 0.5  # every request is queued for a moment


class LiveReply:
    """Any thread may call `receive`. All else belongs to the screen's thread."""

    def __init__(self, question: Question, *, retry: bool = False, begun: Reply | None = None) -> None:
        """A `retry` answers the last question again: afresh, or going on from `begun`."""
        self.question, self.retry, self.begun = question, retry, begun
        self.reply = replace(copy.deepcopy(begun), ending=None) if begun else Reply()
        self._before = begun.totals if begun else Totals()
        self.sent_at = time.monotonic()
        self.figures = Figures(self.reply.totals)
        self._inbox: deque[tuple[Update, float]] = deque()
        self.stop = asyncio.Event()
        self.progress: Progress | None = None
        self.finish_reason: FinishReason = "cancelled"  # unless the reply gets to its end
        self._wait: Wait | None = "unanswered"
        self._was_swapped = False  # just before this event
        self._began = time.monotonic()
        # Parts lag behind tokens and leave out the tags, so the tokens' text waits here until a part claims it.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unclaimed = ""
        self._sources: list[str | None] = []  # of each unclaimed character
        self._thought = False

    @property
    def has_text(self) -> bool:
        """Beyond what was begun."""
        begun = self.begun or Reply()
        return (self.reply.answer, self.reply.thinking) != (begun.answer, begun.thinking)

    @property
    def new_tokens(self) -> int:
        return self.reply.totals.tokens - self._before.tokens

    @property
    def wait(self) -> Wait | None:
        """Why nothing comes."""
        return self._wait if time.monotonic() >= self._began + _NOTICEABLE_SECONDS else None

    def receive(self, event: Update) -> None:
        self._inbox.append((event, time.monotonic()))

    def catch_up(self) -> None:
        totals, before = self.reply.totals, self._before
        while self._inbox:
            event, arrived_at = self._inbox.popleft()
            self._wait = "queued" if isinstance(event, Queued) else "swapped" if event == Swapped(out=True) else None
            if isinstance(event, Started):
                totals.prompt = max(event.prompt_n - before.tokens, 0)
                totals.cached = before.cached if self.begun else event.cache_n
            elif isinstance(event, Progress) and event.stage == "prefill" and event.done:
                totals.prefilled = before.prefilled + event.done
                totals.prefill_seconds = before.prefill_seconds + event.seconds
            elif isinstance(event, Round):
                totals.first_token_seconds = totals.first_token_seconds or arrived_at - self.sent_at
                self._add_round(event)
            self._was_swapped = isinstance(event, Swapped)
            if not self._was_swapped:
                self.progress = event if isinstance(event, Progress) else None

    def _add_round(self, done: Round) -> None:
        if self._was_swapped:  # its time holds the whole pause, which is no part of the speed
            totals = self.reply.totals
            done = replace(done, seconds=totals.seconds / max(totals.rounds, 1), plain_seconds=None)
        self.figures.add(done)
        for index, token in enumerate(done.tokens):
            text = "" if token.place == "end" else self._decoder.decode(token.piece)
            self._unclaimed += text
            self._sources += [done.origin(index)] * len(text)
            self._thought |= token.place == "thinking"
        for part in done.parts:
            self._add_part(part)

    def _add_part(self, part: Part) -> None:
        reply = self.reply
        if part.kind == "thinking":
            if not reply.thinking and self._unclaimed.lstrip().startswith(THINK_OPEN):
                self._claim(THINK_OPEN)
            _extend(reply.thinking_origins, self._claim(part.text))
            reply.thinking += part.text
        elif part.kind == "content":
            if not reply.answer and self._thought:
                self._claim(THINK_CLOSE)
            _extend(reply.answer_origins, self._claim(part.text))
            reply.answer += part.text

    def _claim(self, text: str) -> list[str | None]:
        """The source of each character. A trailing U+FFFD, for an unfinished character, is the target's."""
        spelled = text if text in self._unclaimed else text.removesuffix("\ufffd")
        start = self._unclaimed.find(spelled)
        if start < 0:
            return [None] * len(text)
        end = start + len(spelled)
        sources = self._sources[start:end]
        self._unclaimed, self._sources = self._unclaimed[end:], self._sources[end:]
        return sources + [None] * (len(text) - len(spelled))


def _extend(origins: Origins, sources: list[str | None]) -> None:
    for source, run in groupby(sources):
        end = origins[-1][0] if origins else 0
        if origins and origins[-1][1] == source:
            origins.pop()
        origins.append((end + len(list(run)), source))
