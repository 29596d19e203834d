import pytest
from server.running import free_port
from server.scripted import SCRIPTED_ENGINE
from support.gguf_edit import edited
from support.tiny_models import CHAT_TEMPLATE

from localspec.conversations import spares
from localspec.engine.worker.client import EngineWorker


@pytest.fixture(autouse=True)
def private_desktop(tmp_path, monkeypatch):
    """No test reaches the user's conversations, clipboard, editor or server."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("LOCALSPEC_URL", f"http://127.0.0.1:{free_port()}")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "VISUAL", "EDITOR", "COLORFGBG", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(spares, "_FOLDERS", ())
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def thinker(tiny_llama, tmp_path_factory):
    """The tiny model, with a template that thinks unless it is told not to."""
    opening = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
    output = tmp_path_factory.mktemp("thinker") / "thinker.gguf"
    return edited(tiny_llama, output, {"tokenizer.chat_template": CHAT_TEMPLATE + opening})


@pytest.fixture
def obedient_engine(monkeypatch):
    """The real engine, which says what `server.scripted.say` puts in its prompt."""
    monkeypatch.setattr(EngineWorker, "engine_factory", SCRIPTED_ENGINE)
