"""What is on screen. To write the snapshots again, run with LOCALSPEC_UPDATE_SNAPSHOTS=1."""

import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from tui.driving import PuppetClient, chat, in_event_loop, saved_conversations, until

from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.store import Saved, folder
from localspec.engine.events import Progress, Round
from localspec.hub.catalogue import load_catalogue
from localspec.tui import preferences
from localspec.tui.rendering.look import DARK, LIGHT
from localspec.tui.screens import picker
from localspec.tui.screens.dialogs import Confirm

ANSWER = """\
## Binary search

It **halves** the range at each step, so a sorted list of `n` items takes about log2(n) steps.

```python
def search(items, wanted):
    return bisect_left(items, wanted)  # the first place
```

1. Keep the list sorted.
2. Mind the ends.

| Items | Steps |
|---|---|
| 1,000 | 10 |
"""


def check_snapshot(user, name):
    path = Path(__file__).with_name("snapshots") / f"{name}.txt"
    if os.environ.get("LOCALSPEC_UPDATE_SNAPSHOTS"):
        path.write_text(user.screen())
    assert user.screen() == path.read_text()


async def ask(user, text="How does binary search work?"):
    await user.enter(text)
    await until(lambda: user.session.live.reply.totals.prompt)


@pytest.mark.parametrize("size", [(40, 20), (80, 24), (160, 50)])
@in_event_loop
async def test_the_chat(size):
    async with chat(client=(client := PuppetClient()), size=size) as user:
        await ask(user)
        user.session.live.reply.totals.first_token_seconds = 0.1  # the one figure that would come from the clock
        client.say("They want a short answer, with code.", "thinking")
        client.say(ANSWER)
        client.finish()
        await user.settle()
        check_snapshot(user, "chat-{}x{}".format(*size))
        await user.press("f2")
        await user.sees("acceptance" if size[0] > 100 else "Acceptance")


@in_event_loop
async def test_origins_in_both_themes_and_a_paused_policy():
    async with chat(client=(client := PuppetClient())) as user:
        await ask(user)
        client.say("a1 a2 a3 t1 a4 t2 b1 b2 b3 b4 t3")
        for _ in range(5):
            client.receive(Round("", (0,), None, 0, 0, 0.03))
        await user.press("ctrl+o")
        await user.sees("paused, 5 rounds")
        check_snapshot(user, "origins")
        for palette in (DARK, LIGHT):
            tints = [user.style_of(word).bgcolor.name for word in ("a1 a2 a3", "b1 b2 b3 b4", "t1", " mtp ")]
            assert tints == [palette.drafters[0][1], palette.drafters[1][1], palette.background, tints[0]]
            await user.enter("/theme")
        await user.enter("/theme")
    assert preferences.starting_theme() == "light"


@in_event_loop
async def test_scrolling_up_holds_still_and_only_what_is_in_view_is_drawn():
    turns = [Turn(Question(f"Question {number}"), Reply(ANSWER, ending="stop")) for number in range(200)]
    async with chat(client=(client := PuppetClient()), saved=Saved(Conversation(turns=turns))) as user:
        await ask(user)
        client.say("first\n" * 30)
        await user.sees("first")
        await user.press("pageup")
        await user.sees("More below")
        before = user.screen().splitlines()[:18]
        client.say("second\n" * 30)
        await until(lambda: "second" in user.session.live.reply.answer)
        await user.pause()
        assert user.screen().splitlines()[:18] == before
        await user.press("ctrl+end")
        await user.sees("second")
        assert sum(block._made_for is not None for block in user.chat.transcript.blocks) < 10


@in_event_loop
async def test_no_text_is_markup_or_an_escape_and_a_selection_is_copied():
    text = "[bold]one[/nothing] <b>:smile:</b> &#27;\x1b[2J\x9b"
    async with chat(client=(client := PuppetClient())) as user:
        await user.paste(f"{text}\r\ntwo\rthree")
        assert not user.session.live
        await ask(user, "")
        assert client.request.prompt.messages[0]["content"].endswith("[2J\ntwo\nthree")
        client.say(text, "thinking")
        client.say(text)
        client.finish()
        await user.settle()
        for key in ("ctrl+o", "ctrl+o"):
            assert user.screen().count("[bold]one[/nothing] <b>:smile:</b>") == 3
            assert not {"\x1b", "\x9b"} & set(user.screen())
            await user.press(key)

        row = next(number for number, line in enumerate(user.screen().splitlines()) if line.startswith(" [bold]"))
        await user.pilot.mouse_down(offset=(7, row))
        await user.pilot.hover(offset=(9, row))
        await user.pilot.mouse_up(offset=(9, row))
        await user.press("ctrl+c")
        assert user.app.clipboard == "one"

        await user.press("ctrl+l")
        await user.sees("[bold]one[/nothing]")
        await user.press("ctrl+d")
        await user.sees("Delete “[bold]one[/nothing]")


@in_event_loop
async def test_progress_bars():
    async with chat(client=(client := PuppetClient())) as user:
        await ask(user)
        for stage, words in (("download", "Downloading"), ("convert", "Converting"), ("load", "Loading")):
            client.receive(Progress(stage, "[m]", 5_000_000, 20_000_000))
            await user.sees(f"━ 5/20 MB  {words} [m]")
        client.receive(Progress("prefill", "m", 5, 20))
        await user.sees("━ 5/20 tokens")


@in_event_loop
async def test_help_the_list_of_conversations_and_mistakes():
    folder().mkdir(parents=True)
    (folder() / "damaged.jsonl").write_text("{")
    for day, title in enumerate(("Tides", "A [red]long[/] title " * 9), 1):
        (saved := Saved(Conversation(turns=[Turn(Question(title), Reply("Yes."))]))).write_copy()
        os.utime(saved.path, (0, time.mktime((2026, 1, day, 12, 0, 0, 0, 0, -1))))
    async with chat(client=PuppetClient()) as user:
        await user.press("f1")
        check_snapshot(user, "help")
        await user.press("escape", "ctrl+l")
        await user.sees("3 conversations")
        check_snapshot(user, "conversations")
        await user.press("enter")
        await until(lambda: "is not a saved conversation" in user.notice)

        for typed, advice in {
            "/retyr": "Did you mean /retry?",
            "/set top_p 95": "at most 1",
            "/set tmperature 1": "Did you mean temperature?",
            "/set top_k 0.5": "whole number",
            "/attach absent.txt": "No such file",
            "/copy 1": "no reply yet",
        }.items():
            await user.enter(typed)
            await until(lambda advice=advice: advice in user.notice)
            assert user.box.text == typed
            await user.press("ctrl+c")
        await user.paste("/usr/bin is a folder")
        user.chat.action_run("system")  # as the palette does, over an unsent message
        await user.sees("│ /system")
        await user.enter("Be brief.")
        await ask(user, "")
        assert user.session.conversation.messages(user.session.live.question) == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "/usr/bin is a folder"},
        ]


@in_event_loop
async def test_a_disk_that_cannot_be_written_costs_no_reply():
    folder().parent.mkdir(parents=True)
    folder().touch()
    async with chat(client=(client := PuppetClient())) as user:
        await ask(user)
        client.say("Kept.")
        client.finish()
        await user.settle()
        assert "not saved" in user.notice
        assert user.reply.answer == "Kept."
        await user.press("ctrl+n")
        await user.sees("Not saved")
        folder().unlink()
        await ask(user, "Another")
        assert "Not saved" not in user.screen()
    assert sorted(len(each.turns) for each in saved_conversations()) == [0, 1]


@in_event_loop
async def test_a_torn_line_and_a_setting_that_cannot_be_kept_are_told_of():
    (saved := Saved(Conversation(turns=[Turn(Question("Why?"), Reply("Because of it."))]))).write_copy()
    saved.path.write_bytes(saved.path.read_bytes().partition(b" of it")[0])
    (folder().parent / "chat.json").mkdir()
    async with chat(client=PuppetClient(), saved=Saved.open(saved.path)) as user:
        await user.sees("cut short by a crash or a full disk")
        await user.sees("Because")
        await user.enter("/theme")
        assert "will not remember this theme" in user.notice
        assert user.app.theme == "light"


@in_event_loop
async def test_a_long_paste_is_folded_and_sent_whole():
    long = "a line\n" * 5000 + "the end"
    async with chat(client=(client := PuppetClient())) as user:
        await user.press("a")
        await user.paste(long)
        await user.sees("a[Text 1: 5,001 lines, 35,007 characters; Ctrl+G edits it]")
        await user.press("left", "left", "b")  # inside the label
        assert user.box.message == f"a{long}b"
        await user.press("left", "backspace")
        assert user.box.text == "ab"
        await user.press("ctrl+z")
        await ask(user, "")
        assert client.request.prompt.messages[0]["content"] == f"a{long}b"
        await user.sees("the endb")
        await user.press("escape")  # with no reply, it comes back
        await user.settle()
        assert (user.box.message, len(user.box.text) < 80) == (f"a{long}b", True)
        await user.press("ctrl+l")
        await user.paste("\x1b[2J" + "word " * 10_000)
        assert user.app.screen.query_one("Input").value == "[2Jword" + " word" * 78 + " w"


@in_event_loop
async def test_a_long_reply_scrolls_line_by_line_and_is_coloured_when_its_lexer_has_loaded():
    code = "".join(f"let n{number} = 1;\n" for number in range(150))
    turns = [Turn(Question("a"), Reply(f"```rust\n{code}```", ending="stop"))]
    async with chat(client=PuppetClient(), saved=Saved(Conversation(turns=turns))) as user:
        await user.sees("n149")
        await until(lambda: user.style_of("let").color != user.style_of("n149").color)
        for key in ("pageup", "pagedown"):
            seen = set()
            for _ in range(11):
                seen |= set(re.findall(r"n(\d+) =", user.screen()))
                await user.press(key)
            assert seen == set(map(str, range(150)))
        assert user.chat.transcript.following


def fit_of(gigabytes, where="hip:0", room=32):
    size = int(gigabytes * 1e9)
    return SimpleNamespace(
        fits=gigabytes < room, estimated=True, download_bytes=size, total_bytes=size, where=where, context=4096
    )


@in_event_loop
async def test_the_picker_recommends_and_asks_before_a_large_download(monkeypatch):
    sizes = {"qwen3.8-27b": 18, "qwen3.8-27b-q6": 40}
    monkeypatch.setattr("localspec.engine.loading.fitting.fit", lambda options: fit_of(sizes.get(options.model, 0.5)))
    async with chat() as user:
        for text in ("recommended", "With its drafters", "F1 help"):  # which are drawn in any order
            await user.sees(text)
        await user.pause()
        check_snapshot(user, "picker")
        await user.press("enter")
        assert isinstance(user.app.screen, Confirm)
        assert "qwen3.8-27b needs a download of 18.0 GB" in user.app.screen.question
        await user.press("n", "escape")
        assert user.session.client is None
        await user.enter("Hi")
        assert "/model" in user.notice


@in_event_loop
async def test_the_picker_loads_a_real_model(tiny_llama, tmp_path):
    (tmp_path / "config/localspec").mkdir(parents=True)
    (tmp_path / "config/localspec/models.toml").write_text(f'default = "mine"\nmodels.mine.path = "{tiny_llama}"')
    preferences.remember("model", "gone.gguf")
    async with chat(max_tokens=2) as user:
        await user.sees("recommended")
        (row,) = (line for line in user.screen().splitlines() if "recommended" in line)
        assert row.split()[1:4] == ["mine", "on", "disk"]
        await user.press("enter")
        await user.send("Hi")
        assert user.session.conversation.setup.model == preferences.recall("model") == "mine"


def test_a_cpu_is_not_recommended_all_that_fits():
    names = ("mine", *picker.FOR_A_CARD, *picker.FOR_A_CPU)
    assert set(names[1:]) <= load_catalogue().entries.keys()
    fits = {name: fit_of(1, "cpu") for name in names}
    assert picker.recommend(fits, "mine") == "mine"
    assert picker.recommend(fits | {"mine": fit_of(99, "cpu")}, "mine") == "smollm2-360m"
    assert picker.recommend({"mine": "It is damaged."}, "mine") is None
