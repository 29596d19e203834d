"""`localspec chat` itself, in a pseudo-terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios

from server.running import wait_until
from tui.driving import saved_conversations

from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.store import Saved


def test_it_resumes_and_a_signal_ends_it_cleanly(tiny_llama):
    Saved(Conversation(turns=[Turn(Question("Earlier"), Reply("Yes."))])).write_copy()
    ours, theirs = pty.openpty()
    options = ["--resume", "--system=Be brief.", "--device=cpu", "-t", "1", "-n", "4", "--ignore-eos"]
    command = [sys.executable, "-m", "localspec", "chat", tiny_llama, *options]
    shown = bytearray()

    def screen():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 65536))
        return shown

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            wait_until(lambda: b"Earlier" in screen())
            assert all(termios.tcgetwinsize(theirs))  # a new terminal has no size, as on a serial line
            os.write(ours, b"\x1b[200~Two\rlines\x1b[201~\r")
            wait_until(lambda: b"4 tokens" in screen())
            process.terminate()
            wait_until(lambda: screen() and process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert b"localspec chat --resume" in screen()
    (conversation,) = saved_conversations()
    assert [turn.question.text for turn in conversation.turns] == ["Earlier", "Two\nlines"]
    assert conversation.setup.system == "Be brief."
    os.close(ours)
    os.close(theirs)
