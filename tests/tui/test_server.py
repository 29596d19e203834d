"""The chat on a real server."""

import math
from dataclasses import replace

import pytest
from server.running import read_until, running_server
from server.scripted import FILLER, SLOWLY, say
from tui.driving import chat, in_event_loop, until

from localspec.cli.attaching import find_server, refuse_load_options
from localspec.cli.options import engine_options
from localspec.conversations.records import Question
from localspec.engine.events import Round, Swapped
from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError
from localspec.service import manager
from localspec.tui.reply import LiveReply
from localspec.tui.server_client import Server, ServerClient


@pytest.fixture(scope="module")
def served(thinker):
    with running_server(thinker, "-c", 1024, "--device=cpu", "--api-key=secret", scripted=True) as server:
        yield Server(server.url, "secret")


@in_event_loop
async def test_a_server_gives_the_same_figures(served):
    async with chat(client=ServerClient(served), ignore_eos=False, size=(120, 40)) as user:
        await user.send(say("Hm, é.\n</think>\n\nYes, café."))
        assert (user.reply.thinking, user.reply.answer, user.reply.ending) == ("Hm, é.", "Yes, café.", "stop")
        assert {source for _, source in user.reply.answer_origins} == {"scripted", None}
        assert user.reply.totals.speed_up and user.reply.totals.first_token_seconds
        assert list(user.reply.totals.by_drafter) == ["scripted"]
        for text in (served.url, "of 1,024", " MB", "by draft position"):
            await user.sees(text)

        await user.send("/draft none")
        user.session.flags = replace(user.session.flags, sampling=Sampling(logit_bias={5: -math.inf, 6: 1.5}))
        await user.send("/set max_tokens 3")
        await user.send("More")
        assert (user.reply.totals.tokens, user.reply.totals.drafted, user.reply.ending) == (3, 0, "length")
        assert user.reply.totals.cached > 0

        await user.send("/draft other")
        assert "--local" in user.notice
        user.box.clear()
        await user.send("9 " * 1000)
        assert "/trim" in user.notice


@in_event_loop
async def test_a_server_takes_a_draft_length_continues_and_counts_an_attachment(served, tmp_path):
    async with chat(max_tokens=12, client=ServerClient(served), size=(120, 40)) as user:
        await user.settle()
        await user.send("/draft 2")
        await user.send(say("Hm.\n</think>\n\nOne two three four five six seven eight nine ten."))
        begun = user.reply
        assert len(begun.totals.by_position) == 2
        await user.send("/continue")
        assert (len(user.turns), user.reply.totals.tokens) == (1, 24)
        assert user.reply.thinking.startswith(begun.thinking) and user.reply.answer.startswith(begun.answer)

        (tmp_path / "long.txt").write_text("9 " * 1000)
        await user.send(f"/attach {tmp_path}/*.txt")
        await user.sees("long.txt does not fit")
        assert user.chat.attachments[0].tokens > 1000


@in_event_loop
async def test_a_servers_own_output_cap_is_not_taken_for_a_full_context(tiny_llama):
    with running_server(tiny_llama, "--device=cpu", "-c", 256, "-n", 3) as server:
        async with chat(client=ServerClient(Server(server.url))) as user:
            await user.send("Hi")
            assert user.reply.totals.tokens == 3 and "the server's -n" in user.notice
            await user.send("/set max_tokens 999")
            await user.send("/retry")
            assert "The context is full" in user.notice


@in_event_loop
async def test_a_server_of_another_version_is_to_be_restarted(monkeypatch):
    async def few_properties(client, path, read):
        return read({"build_info": "localspec 0.0.1", "model_alias": "m"})

    monkeypatch.setattr(ServerClient, "_ask", few_properties)
    with pytest.raises(LocalspecError, match="another version"):
        await ServerClient(Server("http://unused.test")).load(lambda _: None)


@pytest.mark.parametrize(
    ("key", "options", "cure"),
    [
        (None, {}, "--api-key"),
        ("secret", {"model": "thinkr"}, "Did you mean thinker?"),
        ("secret", {"draft": "mtp"}, "no drafter mtp"),
        ("secret", {"context": 512}, "Leave out -c"),
    ],
)
@in_event_loop
async def test_what_a_server_cannot_honour_is_an_error(served, key, options, cure):
    async with chat(client=ServerClient(Server(served.url, key), options.get("model", "")), **options) as user:
        await until(lambda: user.app.return_value)
    assert cure in str(user.app.return_value)


def test_options_for_loading_are_refused(served):
    refuse_load_options(engine_options(draft="none", context=1024)("m"), served)
    with pytest.raises(LocalspecError, match="--device, --parallel, --threads"):
        refuse_load_options(engine_options(device="cpu", parallel=1, threads=2)("m"), served)


def test_a_running_server_is_found(served, monkeypatch):
    assert find_server(None, None) is None
    monkeypatch.setenv("LOCALSPEC_URL", served.url)
    assert find_server(None, "secret") == served
    assert find_server(None, None) == Server(served.url)  # so that the user hears of its key
    assert find_server(served.url.removeprefix("http://") + "/v1/", "secret") == served


def test_the_service_is_found_with_its_key(served, monkeypatch):
    address = served.url.replace("http://127.0.0.1", "0.0.0.0")
    monkeypatch.setattr(manager, "status", lambda: manager.Status(True, address, "inactive", False, False))
    monkeypatch.setattr("localspec.cli.attaching.DEFAULT_PORT", int(address.rpartition(":")[2]))
    monkeypatch.delenv("LOCALSPEC_URL")
    manager.key_path().parent.mkdir(parents=True)
    manager.key_path().write_text("secret\n")
    assert find_server(None, None) == served


@in_event_loop
async def test_a_lost_server_leaves_the_conversation_and_a_way_forward(tiny_llama):
    with running_server(tiny_llama, "--device=cpu", scripted=True) as server:
        async with chat(client=ServerClient(Server(server.url), str(tiny_llama)), ignore_eos=False) as user:
            await user.enter(say("many words " * 40) + SLOWLY)
            await until(lambda: user.session.live.has_text)
            await user.press("escape")
            await user.settle()
            server.wait_for_queue(0, 0)
            assert user.reply.ending == "cancelled"

            await user.enter("Again")
            await until(lambda: user.session.live.has_text)
            server.process.kill()
            await user.settle()
            assert user.reply.answer.startswith("m")
            await user.send("Hello?")
            assert "/local" in user.notice
            assert user.box.text == "Hello?"

            user.box.clear()
            await user.enter("/local")
            await until(lambda: not isinstance(user.session.client, ServerClient))
            await user.send("/set n 2")
            await user.send("Hello?")
            assert [turn.reply.ending for turn in user.turns] == ["cancelled", "error", "length"]


@in_event_loop
async def test_on_a_busy_server_it_says_why_it_waits_and_shows_its_own_figures(tiny_llama):
    neighbour = {"prompt": SLOWLY, "ignore_eos": True, "stream": True, "drafters": []}
    with running_server(tiny_llama, "-c", 1024, "-np", 2, "--draft-len=15", scripted=True) as server:
        async with chat(max_tokens=900, client=ServerClient(Server(server.url)), size=(120, 40)) as user:
            await user.settle()
            user.session.flags = replace(user.session.flags, sampling=Sampling(logit_bias={FILLER: 100}))
            with server.send("/v1/completions", **neighbour) as first:
                read_until(first, '"text"')
                with server.send("/v1/completions", **neighbour):
                    server.wait_for_queue(2, 0)
                    await user.enter("Hi")
                    await user.sees("Queued: the server is busy")
                await user.sees("Paused until other requests")
            await user.settle()
            totals = user.reply.totals
            assert (totals.tokens, totals.rounds, totals.accepted) == (900, 57, totals.drafted)
            assert server.metric("localspec_predicted_tokens_total") > 900
            await user.sees(f"{totals.prompt + 900:,} of 1,024")
            assert "Paused" not in user.screen()


def test_a_pause_is_no_part_of_the_speed():
    live, done = LiveReply(Question("")), Round("", (1, 2), "mtp", 1, 1, 0.5, plain_seconds=0.5)
    for event in (done, Swapped(out=True), Swapped(out=False), replace(done, seconds=60.5, plain_seconds=60.5), done):
        live.receive(event)
    live.catch_up()
    assert (live.reply.totals.tokens / live.reply.totals.seconds, live.reply.totals.speed_up) == (4, 2)
