"""`localspec chat` itself, in a pseudo-terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest
from server.running import wait_until
from support.disk_cache import entries
from textual.events import Paste
from tui.driving import saved_conversations

from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.spares import recover_spares
from localspec.conversations.store import Saved, folder
from localspec.tui.terminal import InputParser
from localspec.tui.wording import printable


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        self._shown = bytearray()

    def screen(self):
        while self.ours and select.select([self.ours], [], [], 0)[0]:
            self._shown.extend(os.read(self.ours, 65536))
        return self._shown

    def sees(self, text):
        wait_until(lambda: text in self.screen())

    def hang_up(self):
        os.close(self.ours)
        self.ours = None

    @contextmanager
    def chat(self, *arguments):
        """Leaving waits for the chat to end."""
        command = [sys.executable, "-m", "localspec", "chat", *arguments, "--local", "--device=cpu", "-t", "1"]
        with subprocess.Popen(command, stdin=self.theirs, stdout=self.theirs, stderr=self.theirs) as process:
            try:
                yield process
                wait_until(lambda: self.screen() and process.poll() is not None)
            finally:
                process.kill()


@pytest.fixture
def terminal():
    yield (made := Terminal())
    for descriptor in filter(None, (made.ours, made.theirs)):
        os.close(descriptor)


def test_it_resumes_and_a_signal_ends_it_cleanly(tiny_llama, terminal):
    Saved(Conversation(turns=[Turn(Question("Earlier"), Reply("Yes."))])).write_copy()
    with terminal.chat(tiny_llama, "--resume", "--system=Be brief.", "-n", "4", "--ignore-eos") as process:
        terminal.sees(b"Earlier")
        assert all(termios.tcgetwinsize(terminal.theirs))  # a new terminal has no size, as on a serial line
        os.write(terminal.ours, b"\x1b[200~Two\rlines\x1b[201~\r")
        terminal.sees(b"4 tokens")
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert b"localspec chat --resume" in terminal.screen()
    (conversation,) = saved_conversations()
    assert [turn.question.text for turn in conversation.turns] == ["Earlier", "Two\nlines"]
    assert conversation.setup.system == "Be brief."


def test_it_keeps_its_prefix_cache_on_disk_and_shows_what_goes_wrong_with_that(hybrid, terminal, cache_folder):
    with terminal.chat(hybrid, "-n", "300", "--ignore-eos") as process:
        terminal.sees(b"cpu (")
        os.write(terminal.ours, b"Hi\r")
        terminal.sees(b"300 tokens")
        os.write(terminal.ours, b"\x11")
    assert process.returncode == 0 and entries(cache_folder, "state")
    terminal.screen().clear()
    with terminal.chat(hybrid, "-n", "5", "--system", "1 2 3 " * 900, "--cache-disk=1") as process:
        terminal.sees(b"cpu (")
        os.write(terminal.ours, b"More\r")
        terminal.sees(b"--cache-disk")
        process.terminate()


@pytest.mark.parametrize("ending", ["the editor", "SIGTERM"])
def test_a_reply_goes_on_while_the_editor_is_open(tiny_llama, terminal, tmp_path, monkeypatch, ending):
    wait = f"until [ -e {tmp_path}/done ]; do sleep 0.1; kill -0 $PPID || exit; done"
    monkeypatch.setenv("VISUAL", f"sh -c 'echo Editing; {wait}; echo Next >$0'")
    with terminal.chat(tiny_llama, "-n", "2000", "--ignore-eos", "--draft=none") as process:
        terminal.sees(b"cpu (")
        os.write(terminal.ours, b"Hi\r")
        wait_until(lambda: terminal.screen() and saved_conversations())
        os.write(terminal.ours, b"\x07")
        terminal.sees(b"Editing")
        wait_until(lambda: [turn.reply.totals.tokens for turn in saved_conversations()[0].turns] == [2000])
        assert terminal.screen().endswith(b"Editing\r\n")
        if ending == "SIGTERM":
            process.terminate()
        (tmp_path / "done").touch()
        if ending == "the editor":
            terminal.sees(b"Next")
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize(("how", "status"), [("Ctrl+Q", 1), ("SIGTERM", 143), ("hanging up", 129)])
def test_quitting_in_mid_reply_on_a_disk_that_cannot_be_written_loses_nothing(tiny_llama, terminal, how, status):
    folder().parent.mkdir(parents=True)
    folder().touch()
    with terminal.chat(tiny_llama, "--ignore-eos") as process:
        terminal.sees(b"for commands")
        os.write(terminal.ours, b"A question\r")
        terminal.sees(b" now ")  # the figures of the first rounds
        {"Ctrl+Q": lambda: os.write(terminal.ours, b"\x11"), "SIGTERM": process.terminate}.get(how, terminal.hang_up)()
    assert process.returncode == status
    folder().unlink()
    assert len(recover_spares()) == 1
    (conversation,) = saved_conversations()
    assert conversation.turns[0].reply.answer
    if how != "hanging up":
        said = terminal.screen().rpartition(b"\x1b[?1049l")[2].decode().replace("\r\n", "\n")
        reply = conversation.turns[0].reply
        assert f"## You\n\nA question\n\n## Assistant ({reply.model})\n\n{printable(reply.answer).rstrip()}" in said
        assert "“A question” is not saved" in said and "--resume" not in said


@pytest.mark.parametrize("size", [1, 2, 5, 7, 1000])
def test_a_paste_with_escapes_and_stray_bytes_presses_no_key(size):
    data, parser = b"a\x1b[200~\x1b[31mred\r\xc3\xa9\xe9\x1b[0m\r\x1b[201~b\x1b[200~c\x1b[201~\r", InputParser()
    found = [event for at in range(0, len(data), size) for event in parser.feed(data[at : at + size])]
    expected = ["a", "\x1b[31mred\ré\ufffd\x1b[0m\r", "b", "c", "enter"]
    assert [event.text if isinstance(event, Paste) else event.key for event in found] == expected
