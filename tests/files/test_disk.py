"""A conversion that cannot finish leaves nothing half-written, and spares the file that was there."""

import errno
import fcntl
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output, exclusive_lock
from localspec.gguf.convert.writer import convert_checkpoint
from localspec.gguf.reader import open_gguf

EARLIER = b"GGUF from an earlier run"
CONVERT = """
import os, resource, signal, sys
from pathlib import Path
from localspec.errors import LocalspecError
from localspec.gguf.convert.writer import convert_checkpoint
try:
    convert_checkpoint(Path(sys.argv[1]), Path(sys.argv[2]), "F16", lambda done, total: {each_chunk})
except LocalspecError as error:
    print(error)
"""


@pytest.fixture
def output(tmp_path):
    path = tmp_path / "out/model.gguf"
    path.parent.mkdir()
    path.write_bytes(EARLIER)
    return path


def folder_of(output):
    return {path.name: path.read_bytes() for path in output.parent.iterdir()}


def convert_in_a_process(checkpoint, output, each_chunk):
    program = CONVERT.format(each_chunk=each_chunk)
    return subprocess.run([sys.executable, "-c", program, checkpoint, output], capture_output=True, text=True)


def test_ctrl_c(checkpoint, output):
    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(
            checkpoint, output, "F16", lambda done, total: signal.default_int_handler(signal.SIGINT, None)
        )
    assert folder_of(output) == {output.name: EARLIER}


def test_too_little_space_is_noticed_first(checkpoint, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    with pytest.raises(LocalspecError, match="needs 3 MB, and 1 MB are free"):
        convert_checkpoint(checkpoint, output, "F16", lambda done, total: pytest.fail("it began to write"))
    assert folder_of(output) == {output.name: EARLIER}


def test_a_disk_that_fills_up_on_the_way(output):
    with pytest.raises(LocalspecError, match="disk filled up"), atomic_output(output, 4) as temporary:
        temporary.write_bytes(b"GG")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert folder_of(output) == {output.name: EARLIER}


def test_a_write_that_the_kernel_refuses(checkpoint, output):
    result = convert_in_a_process(checkpoint, output, "resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))")
    assert result.stdout.startswith(f"Cannot write {output}: File too large.")
    assert folder_of(output) == {output.name: EARLIER}


def test_the_next_run_removes_what_a_killed_one_left(checkpoint, output):
    assert (
        convert_in_a_process(checkpoint, output, "os.kill(os.getpid(), signal.SIGKILL)").returncode == -signal.SIGKILL
    )
    assert len(folder_of(output)) == 2
    assert output.read_bytes() == EARLIER
    convert_checkpoint(checkpoint, output, "F16")
    assert list(folder_of(output)) == [output.name]
    assert "output.weight" in open_gguf(output).tensors


def test_a_live_writers_temporary_is_spared(output):
    with atomic_output(output, 4) as slow:
        slow.write_bytes(b"slow")
        with atomic_output(output, 4) as fast:
            fast.write_bytes(b"fast")
        assert output.read_bytes() == b"fast"
    assert folder_of(output) == {output.name: b"slow"}


def test_the_lock_and_a_plain_flock_exclude_each_other(tmp_path):
    """Other versions of localspec take the plain one, and may have the file open already."""
    path, entered = tmp_path / "new/lock", threading.Event()

    def enter():
        with exclusive_lock(path):
            entered.set()

    with exclusive_lock(path):
        other = path.open("ab")
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        threading.Thread(target=enter, daemon=True).start()
        assert not entered.wait(0.3)
    assert entered.wait(30)


def test_a_lock_that_cannot_be_made_is_named(output):
    with pytest.raises(LocalspecError, match=f"Cannot write {output}"), exclusive_lock(output / "lock"):
        pytest.fail("it was taken")
