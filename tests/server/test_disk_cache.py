"""A server's prefix cache outlasts its worker, with default options."""

import json
import os
import signal

import pytest
from server.running import running_server, wait_until
from support.disk_cache import END, entries

from localspec.cache.disk.folder import PLACE_SETTING


def ask(server, prompt, **body):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 2, "ignore_eos": True} | body
    reply = server.post("/v1/completions", **body)
    return reply["timings"]["cache_n"], reply["choices"][0]["logprobs"]


def test_an_unload_a_switch_a_stop_and_a_kill(hybrid, plain, words, cache_folder, tmp_path):
    (config := tmp_path / "localspec").mkdir()
    (config / "models.toml").write_text(f"[models.other]\npath = {json.dumps(str(plain))}\n")
    environment, prompt = {"XDG_CONFIG_HOME": str(tmp_path)}, [*words(400), END, *words(300)]
    with running_server(hybrid, "-c", 2048, "--idle-unload=1", environment=environment) as server:
        assert "The prefix cache may take" in server.log
        cached, expected = ask(server, prompt)
        server.wait_for_log("Unloaded the model after")
        assert (cached, ask(server, prompt)) == (0, (700, expected))
        assert ask(server, prompt, model="other")[0] == 0
        longer = [*prompt, *words(90)]
        assert ask(server, longer, model=hybrid.stem)[0] == 700
        assert ask(server, prompt, model="other")[0] == 700
        _, expected = ask(server, last := [*longer, *words(90)], model=hybrid.stem)
    with running_server(hybrid, "-c", 2048) as server:
        assert ask(server, last) == (880, expected)
        os.kill(server.worker_pid(), signal.SIGKILL)
        server.process.kill()
    with running_server(hybrid, "-c", 2048) as server:
        assert ask(server, last) == (880, expected) and "Warning" not in server.log


def test_it_can_be_turned_off_and_old_entries_still_expire(plain, words, cache_folder):
    (old := cache_folder / ("a" * 32) / ("b" * 32) / f"1-{'c' * 32}.page").parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (1e9, 1e9))
    with running_server(plain, "-c", 2048, "--cache-disk=0") as server:
        ask(server, words(600))
        wait_until(lambda: not old.exists())
    assert entries(cache_folder) == []


@pytest.mark.parametrize("when", ["at loading", "later"])
def test_the_log_has_one_warning(plain, words, tmp_path, when):
    (file := tmp_path / "file").touch()
    place, options = (file, []) if when == "at loading" else (tmp_path, ["--cache-disk=1"])
    with running_server(plain, "-c", 8192, *options, environment={PLACE_SETTING: str(place)}) as server:
        assert all(ask(server, words(5000))[1] for _ in range(3))
        server.wait_for_log("Warning: The prefix cache")
        assert server.log.count("Warning") == 1
