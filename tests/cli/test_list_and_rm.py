import fcntl
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from hub.mock_hub import REPO
from hub.other_runners import home  # noqa: F401
from hub.test_download import FILE, MODEL, hub, interrupt, serve_checkpoint  # noqa: F401
from huggingface_hub import hf_hub_download, scan_cache_dir
from support.gguf_edit import edited

from localspec.hub.cache import PARTIAL_SUFFIX, cache_folder, download_lock
from localspec.hub.fetch import converted_folder
from localspec.hub.resolve import resolve_model

pytestmark = pytest.mark.usefixtures("hub")


def on_disk(cli):
    return {model["name"]: model["size_bytes"] for model in json.loads(cli("list", "--json").out) if model["path"]}


def blobs():
    return list(cache_folder().glob("*/blobs/*"))


def test_list_shows_the_catalogue_and_what_was_fetched(cli):
    assert on_disk(cli) == {}
    resolve_model(MODEL)
    assert on_disk(cli) == {f"{REPO}:{FILE}": 3 << 20}
    rows = [line.split() for line in cli("list").out.splitlines()]
    assert rows[1] == [f"{REPO}:{FILE}", "3", "MB", "Q8_0", "error", "model", "localspec"]
    assert ["qwen3.8-27b-dflash2", "-", "Q4_K_M", "-", "drafter", "hub"] in rows


def test_list_agrees_with_fit_to_the_byte_and_plans_a_file_once(cli, home, tiny_llama, monkeypatch):  # noqa: F811
    def verdicts(free_bytes):
        monkeypatch.setattr("localspec.backends.host.available_memory", lambda: free_bytes)
        fits = {model["name"]: model["fits"] for model in json.loads(cli("list", "--json").out)}
        return [fits["tiny:1b"], json.loads(cli("fit", "tiny:1b", "--json").out)["fits"]]

    home.ollama("tiny/1b", tiny_llama.read_bytes())
    needed = json.loads(cli("fit", "tiny:1b", "--json").out)["total_bytes"]
    assert verdicts(needed) == [True, True]
    monkeypatch.delattr("localspec.engine.loading.overview.open_gguf")
    assert verdicts(needed - 1) == [False, False]


def test_list_needs_no_cache_folder(cli, home, tiny_llama, tmp_path, monkeypatch):  # noqa: F811
    (blocked := tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    home.ollama("tiny/1b", tiny_llama.read_bytes())
    assert "tiny:1b" in (listed := cli("list")).out and listed.status == 0


def test_a_bad_file_has_its_row_until_it_is_replaced(cli, home, tiny_llama):  # noqa: F811
    def row():
        return next(line for line in cli("list").out.splitlines() if "LM Studio" in line).split()

    path = home.lm_studio("o/two\nlines/m.gguf", b"<html>")
    assert row() == ["o/two", "lines:m.gguf", "0", "kB", "-", "error", "model", "LM", "Studio"]
    edited(tiny_llama, path, {"general.architecture": "gemma3"})
    assert row()[4:7] == ["Q8_0", "error", "model"]
    edited(tiny_llama, path, {"llama.pooling_type": 3})
    assert row()[4:7] == ["Q8_0", "yes", "embedding"]


def test_rm_takes_a_repositorys_default(cli):
    resolve_model(f"hf.co/{REPO}")
    assert cli("rm", f"hf.co/{REPO}", "-y").status == 0
    assert blobs() == []


def test_rm_asks_first_and_takes_only_that_model(cli, monkeypatch):
    path, other = resolve_model(MODEL).path, resolve_model(f"{REPO}:F16").path
    assert "--yes" in cli("rm", MODEL).refusal()
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", 0) as keyboard, os.fdopen(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        keyboard.write(b"\ny\n")
        declined = cli("rm", MODEL)
        assert (declined.status, path.exists()) == (1, True)
        assert str(path) in declined.err
        assert cli("rm", MODEL).out == "Deleted 1 file, 3 MB.\n"
    assert not path.is_symlink()
    assert blobs() == [other.resolve()]
    assert not scan_cache_dir(cache_folder()).warnings
    assert "not on this disk" in cli("rm", MODEL, "-y").refusal()


def test_rm_leaves_what_another_tool_fetched(cli):
    first = resolve_model(MODEL).path
    first.resolve().unlink()  # its receipt stays
    path = Path(hf_hub_download(REPO, FILE, revision=first.parent.name, cache_dir=cache_folder()))
    assert resolve_model(MODEL).path == path
    assert "did not fetch" in cli("rm", MODEL, "-y").refusal()
    assert path.exists()


def test_rm_leaves_a_users_own_file(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "localspec").mkdir()
    (tmp_path / "localspec/models.toml").write_text('models.mine.path = "mine.gguf"')
    (path := tmp_path / "localspec/mine.gguf").touch()
    for name in ("mine", path):
        assert "yourself" in cli("rm", name, "-y").refusal()
    assert path.exists()
    assert "Did you mean mine?" in cli("rm", "mien", "-y").refusal()


def test_a_checkpoint_goes_with_its_last_conversion(cli, tiny_llama, request):
    serve_checkpoint(request.getfixturevalue("hub"), tiny_llama.parent)
    del request.getfixturevalue("hub").files[tiny_llama.name]
    resolve_model(f"{REPO}:Q8_0")
    resolve_model(f"{REPO}:q4_0")
    assert set(on_disk(cli)) == {f"{REPO}:Q8_0", f"{REPO}:Q4_0"}
    assert cli("rm", f"{REPO}:Q8_0", "-y").out.startswith("Deleted 1 file")
    assert cli("rm", f"{REPO}:Q4_0", "-y").status == 0
    assert (on_disk(cli), blobs()) == ({}, [])


def test_list_shows_every_conversion_of_a_pinned_checkpoint(cli, user_catalogue):
    user_catalogue.write_text(f'[models.big]\ncheckpoint = "{REPO}"\nrevision = "v1-final"')
    (converted := converted_folder() / f"{REPO}@v1-final-Q4_0.gguf").parent.mkdir(parents=True)
    converted.touch()
    assert set(on_disk(cli)) == {"big:Q4_0"}


def test_an_unfinished_download_goes_unless_it_is_under_way(cli):
    with pytest.raises(KeyboardInterrupt):
        resolve_model(MODEL, interrupt)
    (partial,) = blobs()
    with download_lock(partial.name.removesuffix(PARTIAL_SUFFIX)).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert cli("rm", MODEL, "-y").refusal()
    assert cli("rm", MODEL, "-y").status == 0
    assert blobs() == []


def test_bash_completes_commands_options_and_models(user_catalogue):
    script = """
    eval "$(_LOCALSPEC_COMPLETE=source_bash localspec)"
    try() { COMP_WORDS=(localspec "$@"); COMP_CWORD=$#; _localspec_completion localspec; echo "${COMPREPLY[*]}"; }
    try li; try chat --resu; try run smollm2-1; try rm smollm2-1
    try rm big : Q4; try rm big :
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    user_catalogue.write_text(f'models.big.checkpoint = "{REPO}"')
    (converted := converted_folder() / f"{REPO}-Q4_0.gguf").parent.mkdir(parents=True)
    converted.touch()
    result = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["list", "--resume", "smollm2-1.7b smollm2-135m", "", "Q4_0", "Q4_0"], (
        result.stderr
    )
