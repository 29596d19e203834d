"""The chat, driven by keys, on a real engine."""

import asyncio
import functools
import os
import signal
from contextlib import asynccontextmanager

from textual import events
from textual.app import App

from localspec.engine.requests import EngineOptions, Request, Sampling
from localspec.errors import LocalspecError
from localspec.tui.app import ChatApp
from localspec.tui.message_box import MessageBox
from localspec.tui.messages import ModelMessage, Notice, UserMessage
from localspec.tui.status import StatusPanel


def in_event_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), timeout=120))

    return run


@asynccontextmanager
async def chat(model, max_tokens, system=None, **options):
    settings = Request("", Sampling(temperature=0), max_tokens, ignore_eos=True)
    app = ChatApp(EngineOptions(str(model), threads=1, **options), settings, system)
    async with app.run_test(size=(80, 24)) as pilot:
        yield app, pilot


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def send(pilot, text):
    pilot.app.post_message(events.Paste(text))
    await pilot.pause()
    await pilot.press("enter")
    await pilot.pause()


async def settle(pilot):
    await until(lambda: pilot.app.reply is None)
    await pilot.pause()


def shown(widget):
    return str(widget.render())


def roles(app):
    return [message["role"] for message in app.history]


@in_event_loop
async def test_a_conversation_with_live_figures_and_a_fresh_start(tiny_llama):
    async with chat(tiny_llama, 12, "Be brief.", draft=str(tiny_llama), draft_len=3) as (app, pilot):
        for key in ("enter", "H", "i", "ctrl+j", "1", "enter"):  # in one burst, and before the model has loaded
            app.post_message(events.Key(key, None))
        await until(lambda: app.reply)
        await settle(pilot)
        assert app.history[:2] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\n1"}]
        assert app.query_one(ModelMessage).source
        panel = shown(app.query_one(StatusPanel))
        assert "acceptance 100%" in panel
        assert "tokens a round 4.00" in panel
        assert "cached 0 " in panel
        assert "-n" in shown(app.query_one(Notice))

        await send(pilot, "More")
        await settle(pilot)
        assert roles(app) == ["system", "user", "assistant", "user", "assistant"]
        assert "cached 0 " not in shown(app.query_one(StatusPanel))

        await pilot.press("ctrl+n")
        assert roles(app) == ["system"]
        assert not app.query("UserMessage, ModelMessage, Notice")
        await pilot.press("ctrl+q")
    assert app.engine.pid is None


@in_event_loop
async def test_a_paste_is_one_unsent_message_and_never_markup(tiny_llama):
    async with chat(tiny_llama, 2) as (app, pilot):
        app.post_message(events.Paste("[bold]one[/nothing]\r\n\x1b[2Jtwo\rthree\n"))
        await pilot.pause()
        assert app.reply is None
        await pilot.press("enter")
        await settle(pilot)
        assert shown(app.query_one(UserMessage)) == "[bold]one[/nothing]\n[2Jtwo\nthree\n"


@in_event_loop
async def test_a_reply_keeps_its_tags_brackets_and_lines_but_no_escapes():
    text = "<div>kept</div>\n[red]a[/] &#27;[2J \x1b[31m**b**"
    async with App().run_test() as pilot:
        message = ModelMessage()
        await pilot.app.mount(message)
        for end in range(len(text) + 1):
            await message.extend_to(text[:end])
        assert [shown(block) for block in message.children] == ["<div>kept</div>\n[red]a[/] \ufffd[2J [31mb"]


@in_event_loop
async def test_a_streamed_list_keeps_every_item_and_its_number():
    text = "Steps:\n\n1. one\n   - inner\n2. two\n\n3. three\n\nEnd"
    async with App().run_test() as pilot:
        message = ModelMessage()
        await pilot.app.mount(message)
        for end in range(0, len(text) + 3, 3):
            await message.extend_to(text[:end])
        await pilot.pause()
        parts = [shown(widget).strip() for widget in message.query("MarkdownBullet, MarkdownParagraph")]
        assert parts == ["Steps:", "1.", "one", "•", "inner", "2.", "two", "3.", "three", "End"]


@in_event_loop
async def test_stopping_and_crashing_keep_the_conversation(smollm_gguf):
    # With no limit and no end of sequence, a reply of this model outlasts any key press.
    async with chat(smollm_gguf("Q8_0"), None, draft="none") as (app, pilot):

        async def start_reply(text):
            await send(pilot, text)
            await until(lambda: app.reply and app.reply.tally.text)

        await start_reply("Count.")
        await until(lambda: "tokens a round 1.00" in shown(app.query_one(StatusPanel)))
        await send(pilot, "Go on.")
        assert app.query_one(MessageBox).text == "Go on."  # it waits for the reply to end
        await pilot.press("escape")
        await settle(pilot)
        assert app.history[-1] == {"role": "assistant", "content": app.query_one(ModelMessage).source}
        assert shown(app.query_one(Notice)) == "Stopped."

        await start_reply("")
        os.kill(app.engine.pid, signal.SIGKILL)
        await settle(pilot)
        assert "starts the engine again" in shown(app.query(Notice).last())
        assert roles(app) == ["user", "assistant"] * 2

        await start_reply("Again.")
        await pilot.press("ctrl+n")
        await start_reply("Hello.")
        await pilot.press("ctrl+c")
        await settle(pilot)
        assert roles(app) == ["user", "assistant"]
        assert len(app.query(ModelMessage)) == 1


@in_event_loop
async def test_a_full_context_offers_a_way_forward(tiny_llama):
    async with chat(tiny_llama, None, context=256) as (app, pilot):
        await send(pilot, "Hi")
        await settle(pilot)
        assert "The context is full" in shown(app.query_one(Notice))

        await send(pilot, "More")
        await settle(pilot)
        assert "Ctrl+N" in shown(app.query(Notice).last())
        assert roles(app) == ["user", "assistant"]
        assert app.query_one(MessageBox).text == "More"

        await pilot.press("ctrl+n", "enter")
        await settle(pilot)
        assert app.history[0] == {"role": "user", "content": "More"}


@in_event_loop
async def test_a_model_that_cannot_load_ends_the_chat_with_its_error(tmp_path):
    async with chat(tmp_path / "missing.gguf", 2) as (app, _):
        await until(lambda: app.return_value)
    assert isinstance(app.return_value, LocalspecError)
    assert "missing.gguf" in str(app.return_value)
