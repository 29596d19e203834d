"""llama.cpp as an outside oracle."""

import os
from pathlib import Path

import pytest

DEFAULT_FOLDER = Path.home() / ".cache/localspec-dev/llama.cpp"


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's commands."""
    commands = Path(os.environ.get("LOCALSPEC_LLAMA_CPP", DEFAULT_FOLDER)) / "bin"
    if not (commands / "llama-server").exists():
        pytest.skip(f"llama.cpp is not installed: run scripts/get-llama-cpp {commands.parent}")
    return commands
