"""The chat, driven by keys, on a real engine."""

import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

from server.scripted import SLOWLY, say
from textual import events
from tui.driving import chat, in_event_loop, saved_conversations, until

from localspec.conversations.store import Saved, saved_paths
from localspec.engine.worker import watchdog
from localspec.errors import LocalspecError
from localspec.tui.screens.library import Library

LONG = say("many words " * 40) + SLOWLY


@in_event_loop
async def test_a_conversation_with_live_figures_and_a_fresh_start(tiny_llama):
    async with chat(tiny_llama, 12, draft=str(tiny_llama), draft_len=3, size=(120, 40)) as user:
        for key in ("enter", "H", "i", "ctrl+j", "1", "enter"):  # in one burst, and before the model has loaded
            user.app.post_message(events.Key(key, None))
        await until(lambda: user.turns)
        assert user.turns[0].question.text == "Hi\n1"
        await user.sees("9 of 9  100%")
        panel = " ".join(user.screen().split())
        for figure in ("tokens a round 4.00", "(estimate) ≈", " ×3", "the target 25%", "cached 0 ", " MB", "cpu ("):
            assert figure in panel
        assert {source for _, source in user.reply.answer_origins} == {tiny_llama.stem, None}
        assert "-n" in user.notice

        await user.send("/draft none")
        await user.send("More")
        assert (user.reply.totals.drafted, user.reply.totals.rounds) == (0, 12)
        assert user.reply.totals.cached > 0
        assert "drafting off" in " ".join(user.screen().split())

        await user.send("/draft missing.gguf")
        await until(lambda: "does not exist" in user.notice)
        assert user.session.info.drafters == (tiny_llama.stem,)
        user.box.clear()
        await user.send("/draft lookup")
        assert user.session.info.drafters == ("lookup",)
        assert len(user.turns) == 2

        await user.press("ctrl+n")
        assert not user.turns
        assert "More" not in user.screen()
        await user.press("ctrl+q")
    assert user.session.client.worker.pid is None


@in_event_loop
async def test_retry_edit_and_fork_come_from_the_cache_and_keep_the_original(tiny_llama):
    async with chat(tiny_llama, 6) as user:
        await user.send("One " * 20)
        await user.send("Two")
        first, second = (turn.reply for turn in user.turns)

        await user.send("/set temperature 5")
        await user.send("/set seed 1")
        await user.press("ctrl+r")
        await user.settle()
        assert len(user.turns) == 2
        assert user.reply.answer != second.answer
        assert user.reply.totals.cached == second.totals.prompt - 1

        await user.enter("/edit")
        await user.press("escape")
        await user.enter("/edit 2")
        await user.press("escape")
        assert user.box.text == ""
        await user.enter("/edit")
        await user.press("enter")
        await user.send(" more")
        assert [turn.question.text for turn in user.turns] == ["One " * 20, "Two more"]
        assert user.reply.totals.cached >= first.totals.prompt

        await user.send("/fork 1")
        await user.send("Three")
        assert user.reply.totals.cached >= first.totals.prompt
    assert sorted(each.turns[-1].question.text for each in saved_conversations()) == ["Three", "Two", "Two more"]


@in_event_loop
async def test_a_file_a_system_prompt_the_editor_and_history(tiny_llama, monkeypatch):
    Path("my notes.txt").write_text("[bold]a[/]\r\n\x1b[2Jb\r\n", "utf-16")
    async with chat(tiny_llama, 2) as user:
        await user.send("Hi")
        bare = user.reply.totals.prompt
        await user.send("/system Be brief.")
        await user.press("ctrl+r")
        await user.settle()
        assert user.reply.totals.prompt > bare

        await user.paste("/att")
        await user.press("tab", "m", "tab", "enter")
        await user.sees("+ my notes.txt")
        append = "import sys; open(sys.argv[1], 'a').write(' it\\n')"
        monkeypatch.setenv("EDITOR", shlex.join([sys.executable, "-c", append]))
        await user.paste("Read")
        await user.press("ctrl+g")
        await until(lambda: user.box.text == "Read it")
        await user.press("enter")
        await user.settle()
        assert user.turns[-1].question.content() == "my notes.txt:\n```\n[bold]a[/]\n\x1b[2Jb\n```\n\nRead it"
        assert not user.chat.attachments

        monkeypatch.setenv("EDITOR", "no-such-editor")
        await user.paste("unsent")
        await user.press("ctrl+g")
        await until(lambda: "Set EDITOR" in user.notice)
        await user.press("up")
        assert user.box.text == "Read it"
        await user.press("down")
        assert user.box.text == "unsent"
        user.box.clear()

        await user.send("/effort high")
        assert "does not think" in user.notice

    async with chat(saved=Saved.open(saved_paths()[0]), max_tokens=2) as user:  # with the last model used
        await until(lambda: user.session.info and user.box.sent)
        assert user.session.info.path == tiny_llama
        assert user.box.sent == ["Hi", "Read it"]
        await user.sees("System prompt: Be brief.")


@in_event_loop
async def test_thinking_effort_copying_and_the_saved_conversations(thinker, obedient_engine):
    answer = "Here:\n\n```python\nprint(1)\n```\n\n```sh\nls\n```"
    async with chat(thinker, draft="none", ignore_eos=False, size=(80, 40)) as user:
        await user.send(say(f"Let me see.\n</think>\n\n{answer}"))
        assert (user.reply.thinking, user.reply.answer) == ("Let me see.", answer)
        assert user.style_of("Let me see.").color != user.style_of("Here:").color
        await user.press("ctrl+t")
        await user.sees("▸ Thinking, 3 words")
        assert "Let me see." not in user.screen()

        await user.press("ctrl+y")
        assert user.app.clipboard == answer
        await user.press("ctrl+b", "down", "enter")
        assert user.app.clipboard == "ls\n"
        await user.send("/export")
        (exported,) = Path().glob("*.md")
        assert f"> Let me see.\n\n{answer}\n" in exported.read_text()

        await user.press("ctrl+n")
        await user.send("/effort none")
        await user.send(say("Plain."))
        assert (user.reply.thinking, user.reply.answer) == ("", "Plain.")

        await user.enter("/chats PRINT")
        await user.sees("1 of 2 conversations")
        await user.press("enter")
        assert user.reply.answer == answer

        await user.enter("/chats print")
        await user.sees("1 of 2 conversations")
        await user.press("ctrl+d", "n")
        assert len(saved_paths()) == 2
        await user.press("ctrl+d", "y")
        assert isinstance(user.app.screen, Library)
        await user.press("escape")
        assert not user.turns  # it was the open one
    assert [each.turns[0].reply.answer for each in saved_conversations()] == ["Plain."]


@in_event_loop
async def test_stopping_crashing_and_quitting_keep_the_conversation(tiny_llama, obedient_engine):
    async with chat(tiny_llama, draft="none", ignore_eos=False) as user:

        async def start_reply(text):
            await user.enter(text)
            await until(lambda: user.session.live and user.session.live.has_text)

        await start_reply(LONG)
        await user.enter("Go on.")
        assert user.box.text == "Go on."  # it waits for the reply to end
        assert saved_conversations()[0].unanswered.text == LONG  # what a kill would leave
        await user.press("escape")
        await user.settle()
        assert user.reply.ending == "cancelled"

        await start_reply("")
        os.kill(user.session.client.worker.pid, signal.SIGKILL)
        await user.settle()
        assert "starts the engine again" in user.notice
        assert len(user.turns) == 2

        await start_reply("Again.")
        await user.press("ctrl+n")
        await start_reply(LONG)
    endings = [[turn.reply.ending for turn in each.turns] for each in saved_conversations()]
    assert endings == [["cancelled"], ["cancelled", "error", "cancelled"]]


@in_event_loop
async def test_a_stopped_engine_is_shown_and_replaced(tiny_llama, monkeypatch):
    async with chat(tiny_llama, 4) as user:
        await user.settle()
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 1)
        os.kill(user.session.client.worker.pid, signal.SIGSTOP)
        await user.enter("Hello")
        await user.sees("The engine has made no progress")
        with monkeypatch.context() as patch:
            patch.setattr(watchdog, "HANG_SECONDS", 1)
            await user.settle()
        assert "so it was ended" in user.notice and "Enter starts the engine again" in user.notice
        await user.press("enter")
        await user.settle()
        assert (user.turns[0].question.text, user.reply.totals.tokens) == ("Hello", 4)


@in_event_loop
async def test_a_drafter_that_is_gone_at_a_restart_is_told_of(tiny_llama, tmp_path):
    draft = Path(shutil.copy(tiny_llama, tmp_path / "small.gguf"))
    (tmp_path / "config/localspec").mkdir(parents=True)
    (tmp_path / "config/localspec/models.toml").write_text(f'[models.a]\npath = "{tiny_llama}"\ndraft = ["{draft}"]\n')
    async with chat("a", 4) as user:
        await user.send("Hello")
        assert user.session.info.drafters == ("small", "lookup")
        draft.write_text("<html>")
        os.kill(user.session.client.worker.pid, signal.SIGKILL)
        await until(lambda: user.session.client.worker.pid is None)
        await user.send("Again")
        assert sum("small.gguf" in getattr(block, "text", "") for block in user.chat.transcript.blocks) == 1
        assert user.session.info.drafters == ("lookup",)
        assert [turn.reply.totals.tokens for turn in user.turns] == [4, 4]


@in_event_loop
async def test_a_full_context_offers_a_way_forward(tiny_llama):
    async with chat(tiny_llama, context=256) as user:
        await user.send("Hi")
        assert "The context is full" in user.notice

        await user.send("More")
        assert "/trim" in user.notice
        assert (len(user.turns), user.box.text) == (1, "More")

        await user.press("ctrl+p")
        await user.paste("make room")
        await until(lambda: "/attach" not in user.screen() and "/trim      Hide" in user.screen())
        await user.press("enter")
        await until(lambda: user.session.conversation.setup.trimmed)
        await user.send("")
        assert [turn.question.text for turn in user.turns] == ["Hi", "More"]


@in_event_loop
async def test_a_model_that_cannot_load_ends_the_chat_with_its_error(tmp_path):
    async with chat(tmp_path / "missing.gguf", 2) as user:
        await until(lambda: user.app.return_value)
    assert isinstance(user.app.return_value, LocalspecError)
    assert "missing.gguf" in str(user.app.return_value)
