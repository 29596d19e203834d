import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from localspec.conversations import spares
from localspec.conversations.attachments import read_attachment, typed_path
from localspec.conversations.export import as_markdown, export
from localspec.conversations.forks import fork
from localspec.conversations.records import Attachment, Conversation, Question, Reply, Settings, Setup, Turn
from localspec.conversations.store import Chosen, Continued, Retry, Saved, as_file, folder, saved_paths
from localspec.conversations.totals import Rate, Totals
from localspec.errors import LocalspecError

SAMPLE = Path(__file__).with_name("version-1.jsonl")
ENDLESS_WRITER = """
from localspec.conversations.records import *
from localspec.conversations.store import Saved
saved = Saved(Conversation())
while True:
    saved.add(Question("q"))
    saved.add(Reply("a" * 50_000))
    print(flush=True)
"""


@pytest.fixture(autouse=True)
def empty_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def talk(saved, *answers):
    for answer in answers:
        saved.add(Question(f"{answer}?"))
        saved.add(Reply(answer))
    return saved


def answers(path):
    return [turn.reply.answer for turn in Saved.open(path).conversation.turns]


def test_version_1_opens():
    question = Question("What is this?", (Attachment("café.txt", "au lait\n"),))
    first = Reply("Tea.", "", [(4, None)], [], Totals(30, 0, 3, 3, 0, 0, 0.2), "cancelled", "smollm2-1.7b")
    totals = Totals(30, 29, 6, 4, 3, 2, 0.25)
    reply = Reply("Coffee.", "French.", [(6, "mtp"), (7, None)], [(7, None)], totals, "stop", "smollm2-1.7b")
    turns = [Turn(question, reply, (first,))]
    assert Saved.open(SAMPLE).conversation == Conversation(
        Setup("qwen3.8-27b", "Be brief.", 1), turns, Question("And then?")
    )


def test_version_1_is_raised_in_place_when_it_is_added_to(tmp_path):
    (path := tmp_path / "old.jsonl").write_bytes(old := SAMPLE.read_bytes())
    saved = Saved.open(path)
    assert path.read_bytes() == old
    saved.add(Reply("Milk."))
    assert path.read_bytes().startswith(old.replace(b'{"version": 1}', b'{"version": 3}'))
    assert (Saved.open(path).conversation, answers(path)) == (saved.conversation, ["Coffee.", "Milk."])


def test_version_2_opens_and_goes_on(tmp_path):
    (path := tmp_path / "old.jsonl").write_bytes(old := SAMPLE.with_name("version-2.jsonl").read_bytes())
    saved = Saved.open(path)
    (turn,) = saved.conversation.turns
    assert turn.question == Question("What is this?", (Attachment("café.txt", "au lait\n"),))
    assert ([each.answer for each in turn.versions], turn.reply.answer) == (["Tea, hot.", "Coffee."], "Tea, hot.")
    talk(saved, "Milk.")
    assert path.read_bytes().startswith(old.replace(b'{"version": 2}', b'{"version": 3}'))
    assert (Saved.open(path).conversation, answers(path)) == (saved.conversation, ["Tea, hot.", "Milk."])


def test_versions_and_settings_are_read_back_from_the_file_and_from_a_copy(tmp_path):
    saved = talk(Saved(Conversation()), "one")
    setup = Setup("m", title="Mine", settings=Settings({"top_k": 5, "min_p": 0.5}, 9, "low", ("mtp",), "auto"))
    totals = Totals(by_drafter={"mtp": Rate(1, 2)}, by_position=[Rate(1, 1), Rate(0, 1)])
    retries = Retry(Reply("two")), Retry(Reply("three"))
    for record in (*retries, Chosen(1), Continued(Reply("two more", totals=totals, model="m")), setup):
        saved.add(record)
    (turn,) = saved.conversation.turns
    assert ([each.answer for each in turn.versions], turn.reply.totals) == (["one", "two more", "three"], totals)
    (copy := tmp_path / "copy.jsonl").write_bytes(as_file(saved.conversation))
    for read in (Saved.open(saved.path).conversation, Saved.open(copy).conversation):
        assert (read.setup, read.turns[0].reply, len(read.turns[0].later)) == (setup, turn.reply, 1)


def test_a_damaged_file_cannot_give_a_rate_above_one():
    assert [Rate(*counts).value for counts in ((10**18, 1), (1, 2), (1, 0))] == [1, 0.5, None]


def test_each_fork_has_a_title_of_its_own():
    conversations = [talk(Saved(Conversation()), "one", "two").conversation]
    for original in (0, 0, 1):
        conversations.append(fork(conversations[original], 1))
        Saved(conversations[-1]).write_copy()
    assert [each.title for each in conversations] == ["one?", *(f"Fork {n} of one?" for n in (1, 2, 3))]


def test_what_is_added_is_read_back_and_private():
    saved = Saved(Conversation())
    saved.add(Setup("m", "s"))
    assert not saved_paths()
    talk(saved, "one", "line\u2028\r\n\udce9").add(Question("unanswered"))
    saved.add(Retry(Reply("two")))
    assert saved_paths() == [saved.path]
    assert Saved.open(saved.path).conversation == saved.conversation
    assert (answers(saved.path), saved.conversation.unanswered) == (["one", "two"], Question("unanswered"))
    assert folder().stat().st_mode & 0o077 == 0


@contextmanager
def files_limited_to(size):
    """As a full disk does, it takes part of a write and then refuses."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("padding", [b"", b"\0" * 300], ids=["cut", "zeroed"])
def test_a_file_cut_anywhere_keeps_what_it_holds_and_goes_on_in_place(padding):
    path, text = talk(Saved(Conversation()), "one").path, 'tw\\ö\n\x1b"界'
    finished = path.stat().st_size
    content, kept = talk(Saved.open(path), text).path.read_bytes(), ""
    for size in range(finished, len(content)):
        path.write_bytes(content[:size] + padding)
        saved = Saved.open(path)
        torn = bool(padding) or b"\n" not in content[size - 1 : size + 1]
        assert ["cut short" in note for note in saved.notes] == [True] * torn
        saved.notes.clear()
        talk(saved, "three")
        assert (saved_paths(), saved.notes) == ([path], [])
        assert Saved.open(path).conversation == saved.conversation
        first, *middle, last = answers(path)
        assert (first, last) == ("one", "three")
        assert text.startswith("".join(middle)) and "".join(middle).startswith(kept)
        kept = "".join(middle)
    assert kept == text


def test_a_torn_retry_keeps_the_whole_reply_and_a_bare_header_goes_on():
    saved = talk(Saved(Conversation()), "one")
    saved.add(Retry(Reply("another")))
    saved.path.write_bytes(saved.path.read_bytes()[:-20])
    assert answers(saved.path) == ["one"]
    saved.path.write_text('{"version": 1}')
    assert answers(talk(Saved.open(saved.path), "two").path) == ["two"]
    assert saved_paths() == [saved.path]


def test_a_second_window_is_told_from_a_torn_line():
    path = talk(Saved(Conversation()), "one").path
    path.write_bytes(path.read_bytes() + b'{"quest')
    first, second = Saved.open(path), Saved.open(path)
    talk(first, "left")
    talk(second, "right")
    assert (answers(path), answers(second.path)) == (["one", "left"], ["one", "right"])
    assert ["changed elsewhere" in note for note in first.notes + second.notes] == [False, False, True]


def test_what_a_full_disk_refused_is_written_once_there_is_room():
    saved = talk(Saved(Conversation()), "one")
    with files_limited_to(saved.path.stat().st_size + 100):
        saved.add(Question("two?"))
        for record in (Reply("two" * 100), Question("three?")):
            with pytest.raises(LocalspecError, match="File too large"):
                saved.add(record)
    assert saved.unwritten == [Reply("two" * 100), Question("three?")]
    saved.add(Reply("three"))
    assert (list(folder().iterdir()), saved.notes, saved.failure) == ([saved.path], [], None)
    assert answers(saved.path) == ["one", "two" * 100, "three"]


def test_a_spare_is_private_and_waits_until_it_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    monkeypatch.setattr(spares, "_FOLDERS", [str(tmp_path)])
    conversation = Conversation(turns=[Turn(Question("Why?"), Reply("So."))])
    with files_limited_to(10):
        assert spares.write_spare(Saved(conversation)) is None
    spare = spares.write_spare(Saved(conversation))
    assert (list(tmp_path.iterdir()), spare.stat().st_mode & 0o077) == ([spare], 0)
    with files_limited_to(10):
        assert f"still waits in {spare}" in spares.recover_spares()[0]
    with monkeypatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path / "other"))
        assert not spares.recover_spares()
    assert "“Why?” could not be saved earlier" in spares.recover_spares()[0]
    assert (Saved.open(*saved_paths()).conversation, spare.exists()) == (conversation, False)


def test_a_kill_loses_no_finished_turn():
    with subprocess.Popen([sys.executable, "-c", ENDLESS_WRITER], stdout=subprocess.PIPE) as writer:
        finished = writer.stdout.read(5)
        writer.send_signal(signal.SIGKILL)
        finished += writer.stdout.read()
    assert len(answers(*saved_paths())) >= len(finished) >= 5


def test_two_windows_and_a_deletion_lose_nothing():
    first = talk(Saved(Conversation()), "one")
    second = Saved.open(first.path)
    talk(first, "left")
    talk(second, "right")
    first.path.unlink()
    talk(first, "more")
    assert sorted(map(answers, saved_paths())) == [["one", "left", "more"], ["one", "right"]]
    assert "was deleted" in first.notes[0] and "changed elsewhere" in second.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 4}\n', "Upgrade localspec"),
        ("[]", "not a saved conversation"),
        ('{"version": 1}\n{"question": {"text": 3}}\n', "Line 2"),
        ('{"version": 1}\n{"setup": {"trimmed": -1}}\n', "Line 2"),
        ('{"version": 1}\n{"reply": {"totals": {"tokens": 10000000000000000000}}}\n', "Line 2"),
        ('{"version": Infinity}\n', "not a saved conversation"),
        pytest.param("[" * 2000, "not a saved conversation", id="deep header"),
        pytest.param('{"version": 1}\n' + "[" * 2000 + "\n", "Line 2", id="deep line"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(LocalspecError, match=message):
        Saved.open(tmp_path / "a.jsonl")


def test_an_export_closes_cut_off_code_and_replaces_nothing(tmp_path):
    conversation = talk(Saved(Conversation()), "../a b", "````py\nx = 1").conversation
    assert as_markdown(conversation).endswith("## Assistant\n\n````py\nx = 1\n````\n")
    assert [export(conversation, tmp_path).name for _ in range(2)] == ["a-b.md", "a-b-2.md"]
    with pytest.raises(LocalspecError, match="exists"):
        export(conversation, tmp_path / "a-b.md")


@pytest.mark.parametrize(("opening", "end"), [("<!-- a", "-->"), ("<SCRIPT>\nb", "</script>"), ("`\x1b``", "```")])
def test_a_reply_that_was_cut_off_hides_no_later_turn(opening, end):
    assert f"\n{end}\n\n## You\n\nnext?" in as_markdown(talk(Saved(Conversation()), opening, "next").conversation)


def test_a_failed_export_leaves_nothing(tmp_path):
    conversation = Conversation(turns=[Turn(Question("a"), Reply("b" * 1000))])
    with files_limited_to(100), pytest.raises(LocalspecError, match=r"a\.md: File too large"):
        export(conversation, tmp_path)
    with pytest.raises(LocalspecError, match="no folder"):
        export(conversation, tmp_path / "absent/a.md")
    assert not list(tmp_path.iterdir())


def test_no_field_of_an_export_holds_a_control_character(tmp_path):
    text = "a\x1b]52;c;b\x07\r\x08\x7f\x9b\0\u202e\udce9z"
    question = Question(text, (Attachment(text, text),))
    path = export(Conversation(Setup(text, text), [Turn(question, Reply(text, text))], question), tmp_path)
    content = path.read_bytes().decode()
    assert (content.replace("\n", "") + path.name).isprintable()
    assert content.count("a]52;c;b") == 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.md").write_text("café\n```\n", encoding, newline=newline)
    assert read_attachment(tmp_path / "a.md").fenced() == "a.md:\n````\ncafé\n```\n````"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"caf\xe9", "save it as UTF-8"), (b"a\0b", "not UTF-8"), (b"\n", "empty"), (b"a" * 4_000_001, "over 4 MB")],
    ids=range(4),
)
def test_what_is_no_text_is_refused(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(LocalspecError, match=message):
        read_attachment(tmp_path / "a")


def test_a_pipe_is_refused_unopened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LocalspecError, match="not a plain file"):
        read_attachment(tmp_path / "pipe")


@pytest.mark.parametrize("typed", ["~/a b", "'~/a b' ", '"/h/a b"', r"/h/a\ b", "file:///h/a%20b"])
def test_a_path_as_it_is_typed_or_dropped(typed, monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    assert typed_path(typed) == Path("/h/a b")
