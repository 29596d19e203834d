"""What is written, who can read it, and when it leaves."""

import os
import shutil
import stat
from types import SimpleNamespace

import numpy as np
import pytest
from support.crowds import serve
from support.disk_cache import END, disk_usage, entries, on_disk, once, outcome, settle

from localspec.cache.disk.entries import Entry, Finder, TokenChain, packed
from localspec.cache.disk.folder import Folder
from localspec.cache.disk.tier import CHECKPOINT_GAP
from localspec.engine.requests import Request

pytestmark = pytest.mark.usefixtures("cache_folder")

DAY = 24 * 3600
GIB = 1 << 30


def age(paths, days):
    for path in paths:
        os.utime(path, ns=(then := path.stat().st_mtime_ns - days * DAY * 10**9, then))


@pytest.fixture
def written(monkeypatch):
    """The kind of each entry that is written."""
    kinds, add = [], Folder.add
    monkeypatch.setattr(
        Folder, "add", lambda self, path, *rest: (add(self, path, *rest), kinds.append(path.rpartition(".")[2]))
    )
    return kinds


def test_only_the_owner_can_read_it_whatever_the_umask(hybrid, words, cache_folder):
    cache_folder.mkdir(parents=True)
    cache_folder.chmod(0o755)
    before = os.umask(0)
    try:
        once(hybrid, words(300))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache_folder, *cache_folder.rglob("*"))} == {0o700, 0o600}


def test_short_prompts_and_those_that_skip_the_cache_are_not_written(plain, hybrid, words, written):
    for model in (plain, hybrid):
        with on_disk(model) as engine:
            outcome(engine, [*words(100), END, *words(100)])
            outcome(engine, [*words(600), END, *words(600)], cache_prompt=False)
    assert written == []


def test_a_cpu_starts_no_write_beside_a_round(plain, words, written):
    with on_disk(plain) as engine:
        outcome(engine, words(257), 300)
        engine.scheduler.cache.disk.store.wait(60, for_all=True)
        assert written == []
        settle(engine)
        assert written == ["page"] * 2


def test_a_request_that_skips_the_cache_reads_nothing(plain, words):
    once(plain, prompt := words(300))
    with on_disk(plain) as engine:
        assert [outcome(engine, prompt, cache_prompt=False)[0], once(plain, prompt)[0]] == [0, 299]


def test_a_long_session_writes_each_page_once_and_few_checkpoints(hybrid, words, written):
    history = [*words(500), END]
    with on_disk(hybrid, context=16384) as engine:
        for _ in range(40):
            history += [*words(300), END, *words(3)]
            history += [*outcome(engine, history)[1][0], END]
        settle(engine)
        checkpoints = written.count("state")
        assert checkpoints == 1 + (len(history) - 501) // CHECKPOINT_GAP
    assert written.count("state") == checkpoints + 2
    assert written.count("page") <= len(history) // 256 + checkpoints + 2  # a checkpoint's page is written again, full
    written.clear()
    assert once(hybrid, history[:-13], context=16384)[0] > len(history) - 20
    assert written == []


def test_large_checkpoints_are_written_further_apart(hybrid, words, cache_folder, monkeypatch):
    with on_disk(hybrid) as engine:
        checkpoint_bytes = engine.scheduler.cache.layout.checkpoint_bytes
    monkeypatch.setattr("localspec.cache.disk.tier._WRITTEN_BYTES_A_TOKEN", checkpoint_bytes // 5000)
    with on_disk(hybrid, context=16384) as engine:
        outcome(engine, words(10000), 1)
        settle(engine)
        assert len(entries(cache_folder, "state")) == 1  # at 6,144, where the usual gap gives two


def test_closing_holds_one_conversations_state_at_a_time(hybrid, words, cache_folder, monkeypatch):
    with on_disk(hybrid, parallel=3, context=4096) as engine:
        serve(engine, [Request(words(600), max_tokens=8, ignore_eos=True) for _ in range(3)])
        settle(engine)
        cache, on_disk_before = engine.scheduler.cache, []
        save_end = cache.save_end
        monkeypatch.setattr(
            cache,
            "save_end",
            lambda visit: on_disk_before.append(len(entries(cache_folder, "state"))) or save_end(visit),
        )
    assert on_disk_before == [0, 2, 4] and len(entries(cache_folder, "state")) == 6


def test_the_ends_that_many_unloads_leave_are_thinned(hybrid, words, cache_folder):
    history = [*words(500), END]
    for _ in range(8):
        history += [*words(100), END, *words(3)]
        history += [*once(hybrid, history)[1][0], END]
    assert len(entries(cache_folder, "state")) == 5  # the system prompt's, and two of each of the last two turns
    assert once(hybrid, [*history[:501], *words(9)])[0] == 501


@pytest.mark.parametrize("family", ["plain", "hybrid"])
def test_the_least_recently_used_conversation_leaves_first_and_from_its_end(request, words, cache_folder, family):
    model, (first, second, third) = request.getfixturevalue(family), (words(2000) for _ in range(3))
    once(model, first)
    budget = round(2.6 * sum(each.size_bytes for each in Folder(cache_folder).scan()) / (1 << 20))
    for prompt in (second, first, third):
        once(model, prompt, cache_disk=budget)
        assert disk_usage(cache_folder) <= budget << 20
    cached = [once(model, prompt)[0] for prompt in (first, third, second)]
    assert cached[:2] == [1999, 1999] and cached[2] < 1999 and (family == "hybrid" or cached[2] >= 256)


def test_a_conversation_beyond_the_budget_keeps_its_start_and_is_not_written_over_and_over(
    plain, words, cache_folder, written
):
    prompt = words(5000)
    with on_disk(plain, context=8192, cache_disk=1) as engine:
        for _ in range(3):
            outcome(engine, prompt := [*prompt, *words(100)])
            settle(engine)
    [warning] = engine.warnings
    assert "--cache-disk" in warning and disk_usage(cache_folder) <= 1 << 20
    pages = len(written)
    assert once(plain, prompt, context=8192)[0] == 256 * pages > 0


def test_a_smaller_budget_holds_from_the_start(plain, words, cache_folder):
    once(plain, words(5000), context=8192)
    assert disk_usage(cache_folder) > 2 << 20
    on_disk(plain, cache_disk=1).close()
    assert 0.5 < disk_usage(cache_folder) / (1 << 20) <= 1


def test_one_scan_expires_and_trims(plain, words, cache_folder, monkeypatch):
    once(plain, words(5000), context=8192)
    age([expired := entries(cache_folder)[0]], 15)
    scans, scan = [], Folder.scan
    monkeypatch.setattr(Folder, "scan", lambda self: scans.append(self) or scan(self))
    Folder(cache_folder, 1).trim()
    assert len(scans) == 1 and not expired.exists() and 0.5 < disk_usage(cache_folder) / (1 << 20) <= 1


@pytest.mark.parametrize(
    ("mebibytes", "free", "used", "expected"),
    [
        (None, 500, 0, 32),
        (None, 24, 0, 10),
        (None, 14, 10, 10),
        (None, 3, 0, 0),
        (100 << 10, 500, 0, 100),
        (100 << 10, 24, 10, 30),
        (-1, 500, 0, 496),
    ],
)
def test_the_limit_respects_the_free_space(cache_folder, monkeypatch, mebibytes, free, used, expected):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000 * GIB, free=free * GIB))
    assert Folder(cache_folder, mebibytes).limit(used * GIB) == expected * GIB


@pytest.mark.parametrize("family", ["plain", "hybrid"])
def test_two_weeks_without_use_delete_an_entry_and_use_from_memory_counts(request, words, cache_folder, family):
    model, used, unused = request.getfixturevalue(family), words(600), words(600)
    for prompt in (used, unused):
        once(model, prompt)
    with on_disk(model) as engine:
        outcome(engine, used)
        settle(engine)
        age(entries(cache_folder), 13)
        outcome(engine, used)
    age(entries(cache_folder), 2)
    on_disk(model).close()
    assert [once(model, prompt)[0] for prompt in (used, unused)] == [599, 0]
    age(entries(cache_folder), -400)  # written while the clock was wrong
    Folder(cache_folder).expire()
    assert [each.name for each in cache_folder.iterdir()] == ["CACHEDIR.TAG"]


def test_it_deletes_nothing_that_is_not_its_own(plain, words, cache_folder, tmp_path):
    once(plain, words(600))
    entry = entries(cache_folder)[0]
    (outside := tmp_path / "elsewhere" / entry.parent.name).mkdir(parents=True)
    (cache_folder / ("a" * 32)).symlink_to(outside.parent)
    theirs = [cache_folder / "notes.txt", entry.with_name("mine.page"), outside / entry.name]
    for path in theirs:
        path.write_text("mine")
    assert len(Folder(cache_folder).clear()) == 3 and all(path.read_text() == "mine" for path in theirs)


def test_a_page_is_found_among_thousands_of_siblings(tmp_path):
    chain = TokenChain(list(range(300)))
    wanted = chain.entry(str(tmp_path), "page", 256)
    (directory := tmp_path / wanted.prefix).mkdir()
    for number in range(3000):
        (directory / f"{1 + number % 256}-{number:032x}.page").touch()
    (directory / (own := chain.entry(str(tmp_path), "page", 200)).name).touch()
    assert Finder().longest(wanted) == (own, 200)


@pytest.mark.parametrize("size", [0, 1, 4095, (2 << 20) - 36, (2 << 20) - 35, 5_000_001])
def test_an_entry_of_any_size_reads_back(cache_folder, size):
    data = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    entry = TokenChain([7, 8]).entry(str(cache_folder / ("0" * 32)), "page", 2)
    Folder(cache_folder).add(entry.path, entry.encode(np.array_split(data, 3)), size, 0, {})
    assert np.array_equal(entry.read(size), data)


def test_the_format_is_version_1():
    """A change to these bytes needs a new VERSION, so that older entries are passed over."""
    entry = Entry("/any/" + "0" * 32, TokenChain(list(range(256))).before(1), packed([7, 8]), "page")
    assert (
        entry.path.removeprefix(entry.namespace)
        == "/dd13c6921a6a03846f21caeca8449360/2-54197a395d75ab120dc21792be731968.page"
    )
    assert (
        b"".join(entry.encode([np.arange(3, dtype=np.uint8)])).hex()
        == "4c5350430100000054197a395d75ab120dc21792be7319687f8954080700000008000000000102"
    )
