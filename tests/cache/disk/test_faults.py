"""Whatever happens to the folder costs time, and never the answer."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest
from support.disk_cache import END, disk_usage, entries, kill, on_disk, once, outcome, settle

from localspec.backends.device import DeviceFaultError
from localspec.cache.disk import folder as folders
from localspec.cache.disk.folder import Folder
from localspec.errors import LocalspecError

pytestmark = pytest.mark.usefixtures("cache_folder")


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def replace_with(path, make):
    path.unlink()
    make(path)


DAMAGE = {
    "a bit of the data": lambda path, _: flip(path, -5000),
    "a bit of the tokens": lambda path, _: flip(path, 40),
    "another version": lambda path, _: flip(path, 4),
    "cut off": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path, _: os.truncate(path, 0),
    "zeroed by a power cut": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "longer": lambda path, _: os.truncate(path, path.stat().st_size + 1),
    "another entry's content": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, _: replace_with(path, os.mkfifo),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("family", "kind"), [("plain", "page"), ("hybrid", "page"), ("hybrid", "state")])
def test_a_damaged_entry_is_computed_again_and_replaced(request, words, cache_folder, family, kind, damage):
    model, prompt = request.getfixturevalue(family), [*words(299), END, *words(600)]
    _, expected = once(model, prompt)
    stored = entries(cache_folder, kind)
    DAMAGE[damage](stored[2 if kind == "page" else 1], stored[0])
    with on_disk(model) as engine:
        assert outcome(engine, prompt) == (512 if family == "plain" else 300, expected)
    [warning] = engine.warnings
    assert "damaged" in warning and str(cache_folder) in warning
    assert once(model, prompt) == (899, expected)


@pytest.mark.parametrize("family", ["plain", "hybrid"])
def test_one_reading_mends_a_folder_in_which_every_file_is_damaged(request, words, cache_folder, family):
    model, prompt = request.getfixturevalue(family), [*words(299), END, *words(900)]
    _, expected = once(model, prompt)
    for path in filter(os.path.isfile, cache_folder.rglob("*")):
        flip(path, -1)
    assert [once(model, prompt) for _ in range(2)] == [(0, expected), (1199, expected)]


def test_a_drafters_damaged_entry_never_costs_acceptance(trained, cache_folder):
    options, [prompt] = {"draft": f"mtp,{trained.dflash2}", "draft_len": 3}, trained.prompts(1, 600)
    _, expected = once(trained.target_with_mtp, prompt, **options)
    for drafter in ("mtp", "dflash2"):
        for path in entries(cache_folder):
            if Folder(cache_folder).label(path.parents[1].name)["drafter"] == drafter:
                flip(path, -9)
        assert [once(trained.target_with_mtp, prompt, **options) for _ in range(2)] == [(0, expected), (599, expected)]


def test_another_models_entries_under_this_ones_name_are_not_used(plain, words, cache_folder):
    once(plain, prompt := words(600), device="cpu:portable")
    [foreign] = (each for each in cache_folder.iterdir() if each.is_dir())
    theirs = entries(cache_folder)
    _, expected = once(plain, prompt)
    for ours, other in zip(
        (each for each in entries(cache_folder) if foreign not in each.parents), theirs, strict=True
    ):
        shutil.copy(other, ours)
    assert once(plain, prompt) == (0, expected)


@pytest.mark.parametrize("family", ["plain", "hybrid"])
def test_entries_that_go_between_the_lookup_and_the_read(request, words, cache_folder, monkeypatch, family):
    model, prompt = request.getfixturevalue(family), words(900)
    _, expected = once(model, prompt)
    with on_disk(model) as engine:
        store = engine.scheduler.cache.disk.store
        monkeypatch.setattr(
            store, "read", lambda *given, real=store.read: (Folder(cache_folder).clear(), real(*given))[1]
        )
        assert outcome(engine, prompt) == (0, expected)
    assert engine.warnings == [] and once(model, prompt) == (899, expected)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
def test_a_disk_that_takes_nothing_costs_one_warning_and_is_still_read(plain, words, cache_folder, monkeypatch, number):
    def refuse(path, data):
        path.write_bytes(b"half")
        raise OSError(number, os.strerror(number))

    _, expected = once(plain, prompt := words(600))
    before = entries(cache_folder)
    with on_disk(plain) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(folders, "write_direct", refuse)
            assert outcome(engine, prompt) == (599, expected)
            for other in (others := [words(900) for _ in range(3)]):
                outcome(engine, other)
            settle(engine)
        assert entries(cache_folder) == before and not (cache_folder / "partial").exists()
        outcome(engine, others[-1])  # the disk takes entries again
    [warning] = engine.warnings
    assert os.strerror(number) in warning and once(plain, others[-1])[0] == 899


_ON_A_REAL_MOUNT = """
import subprocess, sys
from support.disk_cache import on_disk, once, outcome
model, place, prompt = sys.argv[1], sys.argv[2], [5, 6, 7] * 100
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", place], check=True)
_, expected = once(model, prompt)
subprocess.run(sys.argv[3], shell=True, cwd=place)
with on_disk(model) as engine:
    cached, found = outcome(engine, prompt)
    assert found == expected and all(outcome(engine, [token] * 1500) for token in (8, 9))
print(cached, *engine.warnings, sep="\\n")
"""


@pytest.mark.parametrize(
    ("command", "words"), [("mount -o remount,ro .", "Read-only"), ("cat /dev/zero > filler", "nearly full")]
)
def test_a_real_file_system_that_is_read_only_or_full(plain, cache_folder, command, words):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("it needs a user namespace")
    cache_folder.parent.mkdir()
    script = ["unshare", "-rm", sys.executable, "-c", _ON_A_REAL_MOUNT, plain, cache_folder.parent, command]
    done = subprocess.run(
        script, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert done.returncode == 0, done.stderr
    cached, warning = done.stdout.splitlines()
    assert words in warning and (cached == "299" or words != "Read-only")


def test_a_folder_that_cannot_be_made_or_is_anothers_costs_one_warning(plain, words, cache_folder, monkeypatch):
    _, expected = once(plain, prompt := words(300), cache_disk=0)
    cache_folder.parent.write_text("a file")
    with on_disk(plain) as first:
        assert outcome(first, prompt) == (0, expected)
    cache_folder.parent.unlink()
    once(plain, prompt)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with on_disk(plain) as second:
        assert outcome(second, prompt) == (0, expected)
    assert len(first.warnings) == len(second.warnings) == 1 and "another user" in second.warnings[0]


@pytest.mark.parametrize("family", ["plain", "hybrid"])
@pytest.mark.parametrize("wipe", [lambda path: Folder(path).clear(), shutil.rmtree], ids=["cleared", "deleted"])
def test_after_a_clearing_only_a_conversation_that_goes_on_is_written_again(request, words, cache_folder, family, wipe):
    model, prompts = request.getfixturevalue(family), [[*words(600), END, *words(300)] for _ in range(2)]
    for goes_on in (False, True):
        with on_disk(model) as engine:
            for prompt in prompts:
                outcome(engine, prompt)
            settle(engine)
            wipe(cache_folder)
            if goes_on:
                outcome(engine, prompts[0])
        assert goes_on or entries(cache_folder) == []
    assert [once(model, prompt)[0] for prompt in prompts] == [900, 0]


def test_a_disk_that_hangs_holds_up_no_reply_and_no_closing(plain, words, monkeypatch):
    monkeypatch.setattr("localspec.engine.engine.SAVE_SECONDS", 0.05)
    monkeypatch.setattr("localspec.cache.disk.write_back._BACKLOG_BYTES", 1 << 18)
    monkeypatch.setattr("localspec.cache.disk.write_back._QUEUE_BYTES", 1 << 19)
    released = threading.Event()
    try:
        with on_disk(plain, cache_ram=0) as engine:
            disk = engine.scheduler.cache.disk
            disk.store.submit(released.wait)
            assert all(outcome(engine, words(1500))[1][0] for _ in range(6))
            assert len(disk.write_back._queue) * engine.scheduler.cache.layout.page_bytes < 1 << 20
    finally:
        released.set()


def test_nothing_is_written_from_a_pass_that_turns_out_faulty(hybrid, words, cache_folder, monkeypatch):
    engine, waits = on_disk(hybrid), []

    def wait():
        if engine.scheduler.cache.disk.write_back.has_work:
            waits.append(1)
            raise DeviceFaultError("The link failed.")

    monkeypatch.setattr(engine.device, "wait", wait)
    with pytest.raises(DeviceFaultError):
        outcome(engine, [*words(300), END, *words(300)])
    engine.close()
    assert waits == [1] and entries(cache_folder) == []


@pytest.mark.parametrize("family", ["plain", "hybrid"])
def test_a_restart_cures_a_cache_that_the_device_has_spoilt(request, words, monkeypatch, family):
    model, prompt = request.getfixturevalue(family), [*words(400), END, *words(300)]
    with on_disk(model) as engine:

        def spoil(*given, prefill=engine.runner.prefill):
            prefill(*given)
            engine.device.arrays[engine.runner.programs.layout.paged[1]][0] = 0xFF  # NaN

        monkeypatch.setattr(engine.runner, "prefill", spoil)
        with pytest.raises(LocalspecError, match="not a number"):
            outcome(engine, prompt)
    assert once(model, prompt) == once(model, prompt, cache_disk=0)


def test_an_interrupt_in_the_middle_of_a_step_writes_no_half_state(hybrid, words, cache_folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), on_disk(hybrid) as engine:
        monkeypatch.setattr(engine.runner, "commit", interrupt)
        outcome(engine, words(600))
    assert entries(cache_folder) == []


def test_a_kill_loses_only_the_end(hybrid, plain, words):
    prompt = words(5000)
    for model in (hybrid, plain):
        _, expected = outcome(engine := on_disk(model, context=8192), prompt)
        settle(engine)
        kill(engine)
        assert once(model, prompt, context=8192) == (4096 if model is hybrid else 4864, expected)


_WRITER = """
import random, sys
from support.disk_cache import on_disk, outcome
import localspec.cache.disk.tier as tier
tier.CHECKPOINT_GAP, rng = 256, random.Random(sys.argv[2])
while True:
    with on_disk(sys.argv[1], cache_disk=6, cache_ram=0) as engine:
        for _ in range(3):
            number = rng.randrange(6)
            cached, (_, logprobs, _) = outcome(engine, [10 + number, 2, *range(3, 300), 2] * 3)
            print(number, cached, repr(logprobs), flush=True)
"""


def test_two_processes_share_a_small_folder_and_are_killed_at_random(hybrid, cache_folder):
    """They write, evict and read each other's entries."""
    rng, environment, lines = random.Random(0), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, []
    for turn in range(3):
        commands = ([sys.executable, "-c", _WRITER, hybrid, f"{turn}{side}"] for side in "ab")
        processes = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True, env=environment) for each in commands]
        for process in processes:
            with process:
                lines += [process.stdout.readline() for _ in range(8)]
                time.sleep(rng.random() / 20)
                process.kill()
        assert disk_usage(cache_folder) <= 6 << 20
    prompts = [[10 + number, 2, *range(3, 300), 2] * 3 for number in range(6)]
    with on_disk(hybrid) as engine:
        expected = [repr(outcome(engine, each, cache_prompt=False)[1][1]) for each in prompts]
        engine.reset_cache()
        assert [repr(outcome(engine, each)[1][1]) for each in prompts] == expected
    replies = [line.strip().split(" ", 2) for line in lines]
    assert all(logprobs == expected[int(number)] for number, _, logprobs in replies)
    assert sum(int(cached) > 0 for _, cached, _ in replies) > 8
    assert engine.warnings == [] and not (cache_folder / "partial").exists()
