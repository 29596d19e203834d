"""Drives the chat by keys, and reads its screen."""

import asyncio
import functools
import re
import time
from contextlib import asynccontextmanager
from pathlib import Path

from textual import events
from textual._context import visible_screen_stack

from localspec.conversations.records import Conversation
from localspec.conversations.store import Saved, saved_paths
from localspec.engine.events import ModelSummary, Part, Round, Started, Token
from localspec.engine.requests import EngineOptions, Image, Request, Sampling
from localspec.tui.app import ChatApp
from localspec.tui.widgets.blocks import Notice

PATIENCE_SECONDS = 60


def in_event_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def saved_conversations():
    return [Saved.open(path).conversation for path in saved_paths()]


class Driver:
    def __init__(self, pilot):
        self.pilot, self.app, self.chat = pilot, pilot.app, pilot.app.chat
        self.session, self.box = self.chat.session, self.chat.box

    @property
    def turns(self):
        return self.session.conversation.turns

    @property
    def reply(self):
        return self.turns[-1].reply

    @property
    def notice(self):
        return [block.text for block in self.chat.transcript.blocks if isinstance(block, Notice)][-1]

    def strips(self):
        # As Textual's own painting does. Without it a dialog gets a blank backdrop, and keeps it in its cache.
        visible_screen_stack.set(self.app._background_screens)
        return self.app.screen._compositor.render_strips()

    def screen(self):
        return "".join(f"{strip.text.rstrip()}\n" for strip in self.strips())

    def style_of(self, text):
        return next(segment.style for strip in self.strips() for segment in strip if text in segment.text)

    async def sees(self, text):
        try:
            await until(lambda: text in self.screen())
        except AssertionError:
            raise AssertionError(f"{text!r} is not in\n{self.screen()}") from None

    async def pause(self):
        for _ in range(2):  # a key, and then the worker that it starts
            await self.pilot.pause(0.005)

    async def press(self, *keys):
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
            await self.pause()

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pause()

    async def enter(self, text):
        await self.paste(text)
        await self.press("enter")

    async def settle(self):
        await until(lambda: not self.session.live and not self.session.is_loading and self.chat.held is None)
        await self.pause()

    async def send(self, text):
        await self.enter(text)
        await self.settle()


@asynccontextmanager
async def chat(model="", max_tokens=None, *, client=None, saved=None, size=(80, 24), ignore_eos=True, **options):
    settings = Request("", Sampling(temperature=0), max_tokens, ignore_eos=ignore_eos)
    options = EngineOptions(str(model), **{"threads": 1, "device": "cpu"} | options)
    app = ChatApp(options, settings, saved or Saved(Conversation()), client)
    async with app.run_test(size=size) as pilot:
        yield Driver(pilot)


class PuppetClient:
    """A client whose every event the test gives, for screens that must be the same on each run."""

    model, stall, stop = "puppet", None, None

    async def load(self, report):
        return ModelSummary("puppet", Path(), "hip:0 (a card)", 0, 8192, ("mtp", "lookup"), memory_bytes=2 << 30)

    async def generate(self, request, receive, stop):
        self.request, self.receive, self.stop, self._reason = request, receive, stop, "cancelled"
        receive(Started(1000, 900, 0.0))
        await stop.wait()
        return self._reason

    async def count_tokens(self, text):
        return len(text.split())

    async def count_prompt(self, chat):
        return 1 + 100 * sum(isinstance(part, Image) for message in chat.messages for part in message["content"])

    def close(self):
        pass

    def say(self, text, kind="content"):
        """Each word is a token. Rounds go through a fixed cycle of drafters and acceptances."""
        words, number = re.findall(r"\s*\S+\s*$|\s*\S+", text), 0
        while words:
            drafter, accepted = [("mtp", 3), ("mtp", 1), ("lookup", 4), ("mtp", 2), ("mtp", 0)][number % 5]
            taken, words, number = words[: accepted + 1], words[accepted + 1 :], number + 1
            tokens = tuple(Token(0, word.encode(), 0, "answer" if kind == "content" else kind, ()) for word in taken)
            parts = (Part(kind, "".join(taken)),)
            self.receive(Round("", (0,) * len(taken), drafter, 4, len(taken) - 1, 0.04, parts, tokens, 0.03))

    def finish(self):
        self._reason = "stop"
        self.stop.set()
