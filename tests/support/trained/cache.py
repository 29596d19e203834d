"""Keeps the trained files between test runs, until the source that makes them changes."""

import fcntl
import hashlib
import tempfile
from pathlib import Path

import torch

from .gguf_files import write_all
from .training import Models, train

CACHE = Path.home() / ".cache/localspec-dev/trained"
_WEIGHTS = "modules.pt"
_ONLY_READERS = {"__init__.py", "llama_server.py", "oracle.py"}  # a change to these needs no new training


def trained_folder() -> Path:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    source = b"".join(path.read_bytes() for path in paths if path.name not in _ONLY_READERS)
    folder = CACHE / hashlib.sha256(source).hexdigest()[:16]
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test runs side by side train once
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                unfinished = Path(scratch, "files")
                unfinished.mkdir()
                save_models(train(), unfinished)
                unfinished.rename(folder)
    return folder


def save_models(models: Models, folder: Path) -> None:
    torch.save(models.state_dict(), folder / _WEIGHTS)
    write_all(models, folder)


def load_models(folder: Path) -> Models:
    with torch.random.fork_rng(devices=[]):
        models = Models()
    models.load_state_dict(torch.load(folder / _WEIGHTS, weights_only=True))
    return models.requires_grad_(False)
