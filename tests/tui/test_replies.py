"""Versions of a reply, going on with one, and the settings and figures that stay with a conversation."""

import re
import shutil
from pathlib import Path

import pytest
from tui.driving import PuppetClient, chat, in_event_loop, saved_conversations, until

from localspec.conversations.records import Conversation, Question, Reply, Settings, Setup, Turn
from localspec.conversations.store import Saved, saved_paths
from localspec.engine.events import Progress, Round
from localspec.text.thinking import Phase, ThinkingSplitter
from localspec.tui.commands import complete


def words(user):
    return " ".join(user.screen().split())


async def answer(user, client, typed, text, kind="content", *, finish=True):
    await user.enter(typed)
    await until(lambda: user.session.live and client.stop is user.session.live.stop)
    client.say(text, kind)
    client.finish() if finish else await user.press("escape")
    await user.settle()


@in_event_loop
async def test_a_retry_at_temperature_0_is_called_a_replay_and_its_versions_can_be_paged(tiny_llama):
    async with chat(tiny_llama, 40, draft="lookup", size=(160, 50)) as user:
        await user.send("/draft 7")
        await user.send("Hello there")
        assert "replay" not in user.screen() and user.reply.totals.first_token_seconds > 0
        await user.send("/retry")
        for text in ("% replayed", "Lookup replayed an earlier reply", "lookup replays", "version 2 of 2", "lookup ×"):
            assert text in user.screen()
        await user.send("/stats")
        assert "Replies 2, of 80 tokens" in words(user) and "1 that lookup replayed" in user.screen()
        await user.press("escape", "f2")
        await user.sees("(a replay)")

        await user.press("f3")
        assert "version 1 of 2" in user.screen() and "replay" not in user.screen()
        await user.send("/version 3")
        assert "from 1 to 2" in user.notice
    assert not saved_conversations()[0].turns[0].earlier


@in_event_loop
async def test_continue_goes_on_from_the_chosen_version_in_its_thinking_and_then_its_answer():
    async with chat(client=(client := PuppetClient())) as user:
        await answer(user, client, "Why?", "Let me", "thinking", finish=False)
        assert "/continue" in user.notice
        await answer(user, client, "/retry", "Another.")
        await user.send("/continue")
        assert "is complete" in user.notice
        await user.press("f3")
        await answer(user, client, "/continue", "It is", finish=False)
        assert (client.request.prompt.thinking_start, client.request.prompt.answer_start) == ("Let me", "")
        await answer(user, client, "/continue", "", finish=False)
        await answer(user, client, "/continue", " so.")
        assert (client.request.prompt.messages[-1]["content"], client.request.prompt.answer_start) == ("Why?", "It is")
        assert "It is so. ╰ 5 tokens" in words(user) and "version 1 of 2" in user.screen()
        await answer(user, client, "More", "No.")
        assert client.request.prompt.messages[1]["content"] == "It is so."
    [turn, _] = saved_conversations()[0].turns
    assert [(each.answer, each.ending) for each in turn.versions] == [("It is so.", "stop"), ("Another.", "stop")]


@in_event_loop
async def test_a_continued_reply_is_the_unbroken_one(smollm_gguf):
    async with chat(smollm_gguf("Q8_0"), 12, context=256, draft="none") as user:
        await user.send("Why is the sky blue?")
        whole = user.reply
        await user.send("/set n 6")
        await user.send("/retry")
        await user.send("/continue")
        assert (user.reply.answer, user.reply.answer_origins) == (whole.answer, whole.answer_origins)
        assert (user.reply.totals.prompt, user.reply.totals.tokens) == (whole.totals.prompt, 12)
        assert "/continue goes on" in user.notice


@pytest.mark.parametrize(("begun", "expected"), [("Let me", " see"), ("", "see")])
def test_continued_thinking_keeps_its_first_space(begun, expected):
    (splitter := ThinkingSplitter(Phase.THINKING)).continue_from(begun)
    spans = [span for piece in (" ", "see") for span in splitter.push(piece)]
    assert [part.text for span in spans for part in span.parts] == [expected]


@in_event_loop
async def test_the_panel_shows_counts_and_no_rate_from_a_round_or_two():
    async with chat(client=(client := PuppetClient()), size=(160, 50)) as user:
        await user.enter("Hi")
        await until(lambda: client.stop)
        client.receive(Progress("prefill", "", 100, 100, 0.25))
        for _ in range(9):
            client.receive(Round("", (0,) * 2, "mtp", 2, 1, 0.04))
        client.receive(Round("", (0,) * 4, "mtp", 4, 3, 0.04, extended=2))
        await user.sees("0/1")
        shown = words(user).replace("━", "")
        for text in ("1  100% 10/10", "2  10% 1/10", "3  – 1/1", "mtp 11/20 55%", "lookup 1/2 –", "100 at 400 tok/s"):
            assert text in shown
        assert "expert" not in shown
        for misses in (5, 15):
            client.receive(Round("", (0,), None, 0, 0, 0.04, expert_hits=40, expert_misses=misses))
        await until(lambda: "expert cache hits 80%" in words(user))


@in_event_loop
async def test_settings_stay_with_their_conversation_and_the_command_line_wins():
    async with chat(client=(client := PuppetClient()), max_tokens=50) as user:
        for typed in ("/set top_k 7", "/set temp 0.5", "/draft mtp 4", "/rename  My  [b]title"):
            await user.send(typed)
        await answer(user, client, "Hi", "Yes.")
        await user.send("/set top_p 0.5")
        await user.send("/set")
        assert "top_k 7 ← set" in " ".join(user.notice.split())
    async with chat(client=(client := PuppetClient()), max_tokens=9, saved=Saved.open(*saved_paths())) as user:
        await answer(user, client, "Again", "No.")
        request = client.request
        assert (request.sampling.top_k, request.sampling.top_p, request.sampling.temperature) == (7, 0.5, 0)
        assert (request.max_tokens, request.drafters, request.draft_len) == (9, ("mtp",), 4)
        await user.send("/draft auto")
        assert (user.session.settings.drafters, user.session.settings.draft_len) == (None, "auto")
        await user.send("/draft 16")
        assert "at most 15" in user.notice
        user.box.clear()
        await user.send("/fork")
        await until(lambda: "Fork 1 of My [b]title" in user.notice)


@in_event_loop
async def test_a_saved_drafter_that_is_not_loaded_is_told_of():
    conversation = Conversation(Setup(settings=Settings(drafters=("gone",))), [Turn(Question("a"), Reply("b"))])
    async with chat(client=PuppetClient(), saved=Saved(conversation)) as user:
        await until(lambda: user.session.info)
        await user.sees("drafted with gone")
        assert user.session.settings.drafters is None


@in_event_loop
async def test_a_switch_of_model_is_marked_and_its_path_remembered(tiny_llama):
    Path("my models").mkdir()
    other = Path(shutil.copy(tiny_llama, "my models/other.gguf")).absolute()
    Path("my models/notes.txt").touch()
    async with chat(tiny_llama, 6, size=(120, 40)) as user:
        await user.send("Hi")
        await user.paste("/model my")
        await user.press("tab", "tab", "enter")
        await until(lambda: user.session.info and user.session.info.name == "other")
        await user.sees(f"The model is now other. It was {tiny_llama.stem}.")
        assert "Speed – tok/s" in words(user) and "Context 0 of" in words(user)
        await user.send("More")
        await user.send("/retry")
        assert user.screen().count("The model is now") == 1
        await user.send("/stats")
        assert re.search(rf"│ {tiny_llama.stem} │.*?│ Replies 1,.*│ other │.*?│ Replies 2,", words(user))
    assert saved_conversations()[0].setup.model == str(other)
    assert (complete("/model oth"), complete("/model smollm2-3")) == (f"/model {other}", "/model smollm2-360m")


@in_event_loop
async def test_attachments_show_their_tokens_and_one_that_does_not_fit_is_blamed(tiny_llama):
    Path("docs").mkdir()
    Path("docs/small.md").write_text("Hello")
    Path("docs/big.md").write_text("9 " * 400)
    async with chat(tiny_llama, 2, context=512) as user:
        await user.enter("/attach docs")  # before the model has loaded
        await user.send("Read")
        await until(lambda: "The largest is docs/big.md, with 8" in user.notice)
        assert "of the context's 512 are free" in user.notice and user.box.text == "Read"
        await user.sees("+ 2 files, 8")
        user.box.clear()
        await user.send("/detach big.md")
        await user.send("Read")
        [small] = user.turns[0].question.attachments
        await user.sees(f"+ docs/small.md, 1 line, {small.tokens} tokens")


@in_event_loop
async def test_a_search_shows_the_line_that_matches():
    answer = "Straße\n" + "words " * 40 + "the Moon pulls\nlast"
    Saved(Conversation(turns=[Turn(Question("Tides?"), Reply("No."), (Reply(answer),))])).write_copy()
    async with chat(client=PuppetClient()) as user:
        await user.enter("/chats moon")
        await user.sees("words the Moon pulls")
        assert user.style_of("Moon").underline and "last" not in user.screen()
