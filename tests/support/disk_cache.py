"""Engines that keep their prefix cache in a folder of the test's own."""

from pathlib import Path

import numpy as np
import pytest

from localspec.cache.disk.folder import PLACE_SETTING, default_path
from support.replies import generate, open_engine
from support.tiny_models import make_gguf

END = 2  # of a turn
_SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 32768}
_HYBRID = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "mtp": True}


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("hybrid"), "qwen35", "Q8_0", head_dim=32, **_SMALL, **_HYBRID)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("plain"), "qwen3", "Q8_0", head_dim=32, **_SMALL)


@pytest.fixture
def words():
    rng = np.random.default_rng(0)
    return lambda count: rng.integers(3, 400, count).tolist()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(PLACE_SETTING, str(tmp_path / "kept"))
    return default_path()


def on_disk(model, draft="none", **options):
    """Its `warnings` are those of loading, and any later ones."""
    engine = open_engine(model, draft, **{"cache_disk": 256, "context": 2048} | options)
    engine.warnings = list(engine.info.warnings)
    engine.warn = engine.warnings.append
    return engine


def outcome(engine, prompt, max_tokens=12, **fields):
    """The tokens that were cached, and all that the cache must not change: ids, log-probabilities and drafts."""
    rounds, finished = generate(engine, prompt, max_tokens=max_tokens, **fields)
    return finished.timings.cache_n, (finished.ids, finished.logprobs, [(r.drafted, r.accepted) for r in rounds])


def once(model, prompt, draft="none", **options):
    """The outcome, from an engine that is started for it and then closed."""
    with on_disk(model, draft, **options) as engine:
        return outcome(engine, prompt)


def settle(engine):
    """Until all that a running engine means to write is written."""
    while engine.has_work:
        engine.step()
    engine.scheduler.cache.disk.store.wait(60, for_all=True)


def kill(engine):
    """Ends it with nothing more written."""
    engine.scheduler.cache.disk.store.close()
    engine.device.close()


def entries(folder, kind="*"):
    """In the order of their positions, if one request has used them all."""
    return sorted(Path(folder).glob(f"*/*/*.{kind}"), key=lambda path: -path.stat().st_mtime_ns)


def disk_usage(folder):
    """As du counts it."""
    return sum(512 * path.lstat().st_blocks for path in (folder, *folder.rglob("*")))
