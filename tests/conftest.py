import os
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = [
    "support.devices",
    "support.files",
    "support.llama_cpp",
    "support.real_models",
    "support.emulator",
    "support.tiny_models",
    "support.disk_cache",
    "support.trained",
    "support.vision_models",
]


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, request):
    """Keeps the user's own catalogue, converted models and other runners' models out of the tests. Downloads stay
    shared, and so do the kernels that were compiled for an NVIDIA card."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_OWN_MODELS_ONLY", "1")
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name in ("LLAMA_API_KEY", "LOCALSPEC_URL", "LOCALSPEC_CACHE_DISK_PATH"):
            patch.delenv(name, raising=False)
        shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or f"{shared}/huggingface")
        patch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("cache")))
        if request.config.getoption("device") and (compiled := Path(shared, "localspec/cuda")).exists():
            (cache / "localspec").mkdir()
            (cache / "localspec/cuda").symlink_to(compiled)
        yield


@pytest.fixture(autouse=True)
def no_earlier_caches():
    """What one test has measured must not steer the policy in another, nor its prompts be found on disk."""
    for name in ("pass-costs", "prefix-cache"):
        shutil.rmtree(f"{os.environ['XDG_CACHE_HOME']}/localspec/{name}", ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def no_real_cards(request):
    """localspec's `--device auto` must mean the same on every machine, unless pytest's own --device names a card."""
    with pytest.MonkeyPatch.context() as patch:
        for name in () if request.config.getoption("device") else ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            patch.setenv(name, "-1")
        yield


@pytest.fixture
def seeded_keys(monkeypatch):
    """Makes replies without a seed repeatable. They still take the rejection rule."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
