"""Images in saved conversations."""

import hashlib
import io
import os

import pytest
from conversations.test_conversations import files_limited_to
from markdown_it import MarkdownIt
from support.vision_models import data_url, picture

from localspec.bench.prompts import gather
from localspec.conversations import image_lines, spares
from localspec.conversations.export import as_markdown, records_as_markdown
from localspec.conversations.forks import fork
from localspec.conversations.records import AttachedImage, Attachment, Conversation, Question, Reply
from localspec.conversations.store import Saved, delete, folder, read_without_images, saved_paths
from localspec.errors import LocalspecError

A, B = (
    AttachedImage(name, hashlib.sha256(data).hexdigest(), 12, 6, data=data)
    for name, data in (("a.png", picture(12, 6, 1)), ("b.png", picture(12, 6, 2)))
)


@pytest.fixture(autouse=True)
def empty_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def show(saved, *turns):
    for attachments in turns:
        saved.add(Question("See?", attachments))
        saved.add(Reply("Yes."))
    return saved


def data_in(path):
    return [image.data for image in Saved.open(path).conversation.images]


def test_each_image_is_stored_once_and_privately():
    path = show(Saved(Conversation()), (A, Attachment("c", "d"), A), (B,)).path
    show(Saved.open(path), (A, B))
    assert data_in(path) == [A.data, A.data, B.data, A.data, B.data]
    assert (path.read_bytes().count(b'{"image"'), path.stat().st_mode & 0o077) == (2, 0)


def test_a_message_has_its_images_first_and_only_the_last_ones_are_new():
    conversation = show(Saved(Conversation()), (Attachment("c", "d"), A)).conversation
    first, _, last = conversation.messages(Question("And?", (B,)), lambda image, is_new: (image.name, is_new))
    assert first["content"] == [("a.png", False), "c:\n```\nd\n```\n\nSee?"]
    assert last["content"] == [("b.png", True), "And?"]


def test_a_listing_reads_no_image():
    saved = show(Saved(Conversation()), (A,), (B,))
    listed = read_without_images(saved.path)
    assert listed == saved.conversation and "b.png" in listed.searchable_text()
    assert [image.data for image in listed.images] == [b"", b""]
    line = image_lines.ImageData(bytes(10_000)).line()
    assert list(image_lines.skipping_images(io.BytesIO(line + b"{}\n" + line[1:]))) == [b"\n", b"{}\n", line[1:]]


def test_a_fork_and_a_second_window_outlast_the_original_and_nothing_outlasts_them():
    original = show(Saved(Conversation()), (A,), (B,))
    window, forked = Saved.open(original.path), Saved(fork(original.conversation, 1))
    forked.write_copy()
    delete(original.path)
    show(window, (A,))
    assert (data_in(forked.path), data_in(window.path)) == ([A.data], [A.data, B.data, A.data])
    assert forked.path.read_bytes().count(b'{"image"') == 1
    (killed := folder() / "killed.partial").write_bytes(A.data)
    os.utime(killed, (0, 0))
    (being_written := folder() / "another-window.partial").touch()
    for path in saved_paths():
        delete(path)
    assert list(folder().iterdir()) == [being_written]


def test_a_crash_in_an_image_keeps_its_question_and_attaching_it_again_mends_it():
    path = show(Saved(Conversation()), (A,), (B,)).path
    content = path.read_bytes()
    start = content.rindex(b'{"image"')
    for size in range(start, content.index(b"\n", start), 7):
        path.write_bytes(content[:size])
        saved = Saved.open(path)
        assert saved.conversation.unanswered == read_without_images(path).unanswered == Question("See?", (B,))
        assert data_in(path) == [A.data, b""] and "b.png is damaged or missing" in saved.notes[-1]
        show(saved, (B,))
        assert (saved_paths(), data_in(path)) == ([path], [A.data, B.data])


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: b"",
        lambda line: line[:100] + line[100:200].swapcase() + line[200:],
        lambda line: line[:100] + bytes(50) + line[150:],
        lambda line: bytes(50) + line[50:],
        lambda line: line[:100] + b"\n" + line[101:],
        lambda line: line[:100] + b"\n",
    ],
    ids=["removed", "changed", "zeroed", "start zeroed", "split", "shortened"],
)
def test_a_damaged_image_is_a_note(damage):
    saved = show(Saved(Conversation()), (A,), (B,))
    line = image_lines.ImageData(A.data).line()
    saved.path.write_bytes(saved.path.read_bytes().replace(line, damage(line)))
    damaged = Saved.open(saved.path)
    assert damaged.conversation == read_without_images(saved.path) == saved.conversation
    assert damaged.notes == ["The saved copy of a.png is damaged or missing, so the model gets a note."]
    first, _, second, *_ = damaged.conversation.messages(Question("And?"), lambda image, _: image.data)
    assert (first["content"], second["content"]) == (f"{A.note()}\n\nSee?", [B.data, "See?"])
    assert "*Lost image: a.png*" in as_markdown(damaged.conversation)


@pytest.mark.parametrize("boundary", [b'\n{"reply"', b'\n{"image"'])
def test_damage_that_reaches_past_an_image_is_not_passed_over(boundary):
    path = show(Saved(Conversation()), (A,)).path
    path.write_bytes(path.read_bytes().replace(boundary, bytes(len(boundary))))
    with pytest.raises(LocalspecError, match="is damaged"):
        Saved.open(path)


def test_an_image_that_a_full_disk_refused_is_in_the_spare_and_is_written_later(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(spares, "_FOLDERS", ())
    saved = show(Saved(Conversation()), ())
    with files_limited_to(saved.path.stat().st_size + 250), pytest.raises(LocalspecError, match="too large"):
        saved.add(Question("See?", (A,)))
    assert "base64" not in records_as_markdown(saved.unwritten)
    spares.write_spare(saved)
    saved.add(Reply("Yes."))
    spares.recover_spares()
    assert ([*map(data_in, saved_paths())], saved.notes) == ([[A.data]] * 2, [])


def test_an_export_holds_its_images():
    odd = AttachedImage("](x) <b>\n.png", B.sha256, 1, 1, data=B.data)
    saved = show(Saved(Conversation()), (A, odd), (A,))
    saved.add(Question("```\nnever closed"))
    tokens = [child for token in MarkdownIt().parse(as_markdown(saved.conversation)) for child in token.children or ()]
    assert [each.attrs["src"] for each in tokens if each.type == "image"] == [data_url(each.data) for each in (A, B, A)]


def test_a_benchmark_gets_notes():
    [prompt] = gather([], [], [], [show(Saved(Conversation()), (A,)).path])["chats"]
    assert prompt.chat.messages == prompt.body["messages"] == [{"role": "user", "content": f"{A.note()}\n\nSee?"}]
