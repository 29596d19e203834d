"""Files that a test may change."""

import shutil

import pytest


@pytest.fixture
def checkpoint(tiny_llama, tmp_path):
    """A small llama checkpoint that the test may change."""
    return shutil.copytree(tiny_llama.parent, tmp_path / "checkpoint", ignore=shutil.ignore_patterns("*.gguf"))


@pytest.fixture
def user_catalogue(tmp_path, monkeypatch):
    """Where the user's models.toml goes. It does not exist yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/localspec").mkdir(parents=True)
    return tmp_path / "config/localspec/models.toml"
