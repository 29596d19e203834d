"""What version 1 left in the data folder is still read. Conversations and models.toml have samples of their own."""

import os
import shutil
from pathlib import Path

import pytest

from localspec.hub.receipts import fetched_files, was_fetched
from localspec.hub.resolve import resolve_model
from localspec.hub.sources import Repo
from localspec.tui import preferences


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return shutil.copytree(Path(__file__).with_name("stored-version-1"), tmp_path / "localspec")


def as_version_2(path):
    path.write_text(text := path.read_text().replace('"version": 1', '"version": 2'))
    return text


def test_a_receipt_vouches_for_its_file_unless_it_is_of_a_later_version(data, tmp_path):
    blob = tmp_path / "models--owner--name/blobs/0a1b"
    blob.parent.mkdir(parents=True)
    blob.write_bytes(b"GGUF")
    os.utime(blob, (1_700_000_000, 1_700_000_000))
    assert was_fetched(blob) and fetched_files() == [(Repo("owner/name"), "name-Q8_0.gguf")]
    as_version_2(data / "fetched/models--owner--name/0a1b.json")
    assert not was_fetched(blob)


def test_the_chat_recalls_its_settings_and_never_overwrites_a_later_version(data):
    assert (preferences.recall("model"), preferences.starting_theme()) == ("qwen3.8-27b", "light")
    later = as_version_2(data / "chat.json")
    preferences.remember("theme", "dark")
    assert (data / "chat.json").read_text() == later


def test_a_converted_model_is_found_where_it_was_put(data):
    path = data / "converted/v1/HuggingFaceTB/SmolLM2-360M-Instruct-Q8_0.gguf"
    path.parent.mkdir(parents=True)
    path.touch()
    assert resolve_model("smollm2-360m").path == path


@pytest.mark.parametrize("text", ["", "[]", "[" * 10**5, '{"version": 1, "model": 3, "repo": 3}'], ids=range(4))
def test_a_damaged_file_counts_as_none(data, text):
    for name in ("chat.json", "fetched/models--owner--name/0a1b.json"):
        (data / name).write_text(text)
    assert (preferences.recall("model"), fetched_files()) == (None, [])
    preferences.remember("model", "caf\udce9.gguf")
    assert preferences.recall("model") == "caf\udce9.gguf"
