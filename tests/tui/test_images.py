"""Images in the chat, on the real engine and on a real server."""

import threading
from pathlib import Path

import pytest
from server.running import running_server
from support.vision_models import asking, picture
from tui.driving import PuppetClient, chat, in_event_loop, saved_conversations, until

from localspec.conversations.attachments import read_attachment, read_attachments
from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.store import Saved, saved_paths
from localspec.engine.requests import Image
from localspec.errors import LocalspecError
from localspec.tui.server_client import Server, ServerClient
from localspec.tui.widgets.blocks import Notice

WIDE = (160, 40)


@pytest.fixture(autouse=True)
def shots(private_desktop):
    for seed, name in enumerate(("[b]a.png", "b.png")):
        Path(name).write_bytes(picture(seed=seed))


def said(user, text):
    return sum(text in block.text for block in user.chat.transcript.blocks if isinstance(block, Notice))


@in_event_loop
async def test_an_image_is_seen_edited_and_resumed_and_a_server_sees_the_same(seeing):
    async with chat(seeing.path, 12, mmproj=str(seeing.mmproj), size=WIDE) as user:
        await user.settle()
        await user.send("/attach [b]a.png")
        await until(lambda: said(user, "82 tokens"))
        await user.sees("+ [b]a.png, image, 320×256, ")
        await user.send("What is this?")
        first = user.reply
        await user.send("/edit")
        await until(lambda: user.box.text == "What is this?")
        user.box.clear()
        await user.enter("/detach")
        await user.send("/attach b.png")
        await user.send("What is this?")
        assert 82 < user.reply.totals.prompt == first.totals.prompt and user.reply.answer != first.answer
        assert [[image.name for image in each.images] for each in saved_conversations()] == [["b.png"], ["[b]a.png"]]
    Path("[b]a.png").unlink()
    with running_server(seeing.path, "--device=cpu", "-t", 1, "-c", 1024, "--mmproj", seeing.mmproj) as server:
        client, saved = ServerClient(Server(server.url)), Saved.open(saved_paths()[1])
        async with chat(max_tokens=12, client=client, saved=saved, size=WIDE) as user:
            await user.send("/retry")
            assert (len(user.turns[0].versions), user.reply.answer) == (2, first.answer)
            await user.send("/attach b.png")
            await until(lambda: said(user, "82 tokens"))
            await user.send("And this?")
            assert user.reply.totals.prompt > first.totals.prompt + 82 and not said(user, "note")


async def refuses_a_new_image_and_notes_an_old_one(**options):
    turn = Turn(Question("See?", (read_attachment(Path("[b]a.png")),)), Reply("Yes.", ending="stop"))
    async with chat(saved=Saved(Conversation(turns=[turn])), max_tokens=2, size=WIDE, **options) as user:
        await user.send("/attach b.png")  # before the model has loaded
        await until(lambda: said(user, "cannot be read. No vision tower"))
        await user.send("And this?")
        await until(lambda: said(user, "cannot be read. No vision tower") == 2)
        assert "--mmproj FILE" in user.notice and "/detach" in user.notice and user.box.text == "And this?"
        assert [file.name for file in user.chat.attachments] == ["b.png"]
        user.box.clear()
        await user.send("/detach b.png")
        for _ in range(2):
            await user.send("And now?")
        assert (len(user.turns), said(user, "only as a note")) == (3, 1)


@in_event_loop
async def test_a_model_without_a_tower(seeing):
    await refuses_a_new_image_and_notes_an_old_one(model=seeing.path, mmproj="auto")


@in_event_loop
async def test_a_server_without_a_tower(seeing):
    with running_server(seeing.path, "--device=cpu", "-t", 1, "-c", 1024) as server:
        await refuses_a_new_image_and_notes_an_old_one(client=(client := ServerClient(Server(server.url))))
        with pytest.raises(LocalspecError, match=r"(?s)128 MiB.*/trim"):
            await client.count_prompt(asking([bytes(100 << 20)]))


@pytest.fixture
def slow_disk(monkeypatch):
    """Attachments are read once it is set."""
    ready = threading.Event()
    monkeypatch.setattr(
        "localspec.tui.actions.read_attachments", lambda typed: ready.wait() and read_attachments(typed)
    )
    yield ready
    ready.set()


@in_event_loop
async def test_a_message_waits_for_the_images_before_it(slow_disk):
    async with chat(client=(client := PuppetClient())) as user:
        for line in ("/attach [b]a.png", "/attach b.png", "Compare"):
            await user.enter(line)
        try:
            await user.sees("Reading the attachments")
            assert not user.session.live
        finally:
            slow_disk.set()
        await until(lambda: client.stop)
        images = [Image(Path(name).read_bytes(), True, name) for name in ("[b]a.png", "b.png")]
        assert client.request.prompt.messages == [{"role": "user", "content": [*images, "Compare"]}]


@in_event_loop
async def test_a_message_is_not_sent_without_the_image_that_failed(slow_disk):
    Path("b.png").write_bytes(picture()[:-900])
    async with chat(client=PuppetClient()) as user:
        for line in ("/attach b.png", "Look"):
            await user.enter(line)
        slow_disk.set()
        await user.sees("b.png cannot be read. It is damaged")
        await user.press("ctrl+c")
        assert (user.box.text, user.session.conversation.questions) == ("Look", [])


@in_event_loop
async def test_a_message_whose_image_a_crash_cut_off_is_not_sent_without_it():
    (saved := Saved(Conversation())).add(Question("Look", (read_attachment(Path("b.png")),)))
    saved.path.write_bytes(saved.path.read_bytes()[:-900])
    async with chat(client=(client := PuppetClient()), saved=Saved.open(saved.path)) as user:
        await user.settle()
        await user.press("enter")
        assert "/attach it again" in user.notice and user.box.text == "Look" and not user.session.live
        user.box.clear()
        await user.send("/attach b.png")
        await user.enter("Look")
        await until(lambda: client.stop)
        assert [image.data for image in saved_conversations()[0].images] == [Path("b.png").read_bytes()]
