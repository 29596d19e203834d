"""Qwen samples the same however it is named. The settings are read from the device, as the kernels got them."""

from pathlib import Path

import pytest
from support.gguf_edit import edited
from support.replies import open_engine, reply

from localspec.engine.requests import Chat, Sampling

FIELDS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repeat_penalty")
THINKING, FOR_CODE, NOT_THINKING = (1, 0.95, 20, 0, 0, 1), (0.6, 0.95, 20, 0, 0, 1), (0.7, 0.8, 20, 0, 1.5, 1)
# All that the real files' headers say of sampling.
KEYS = {"general.sampling.temp": 1.0, "general.sampling.top_p": 0.95, "general.sampling.top_k": 20}
TEMPLATE = {"tokenizer.chat_template": (Path(__file__).parents[1] / "server/thinking_xml.jinja").read_text()}


@pytest.fixture(autouse=True)
def user_catalogue(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "localspec").mkdir()
    return tmp_path / "localspec/models.toml"


@pytest.fixture
def qwen(trained, tmp_path):
    def write(path, name, keys=KEYS):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        return edited(trained.target, tmp_path / path, {"general.name": name} | TEMPLATE | keys)

    return write


def samplers(model):
    """With thinking, and without."""
    engine, found = open_engine(model), []
    for effort in (None, "none"):
        reply(engine, Chat([{"role": "user", "content": "Hello"}], effort=effort), Sampling(), 1)
        [control] = engine.device.read(engine.runner.programs.buffers.sampler.control)
        found.append(tuple(round(float(control[field]), 4) for field in FIELDS))
    return found


@pytest.mark.parametrize(
    ("entry", "repo", "stem", "kind", "thinking"),
    [
        ("qwen3.8-27b", "unsloth/Qwen3.8-27B-GGUF", "Qwen3.8-27B", "UD-Q4_K_XL", THINKING),
        ("qwen3.6-35b-a3b", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "Qwen3.6-35B-A3B", "UD-Q4_K_M", FOR_CODE),
        ("qwen3.5-4b", "unsloth/Qwen3.5-4B-MTP-GGUF", "Qwen3.5-4B", "Q8_0", FOR_CODE),
    ],
)
def test_every_way_to_name_it(qwen, user_catalogue, entry, repo, stem, kind, thinking):
    downloaded = qwen(f"hub/models--{repo.replace('/', '--')}/snapshots/a/{stem}-{kind}.gguf", stem)
    renamed, unnamed = qwen("model.gguf", stem.replace("-", " ")), qwen(f"Qwen_{stem}-MTP-Q8_0.gguf", "Hf", {})
    user_catalogue.write_text(f'[models.mine]\npath = "{renamed}"\n')
    for name in (entry, f"{repo}:{kind}", downloaded, renamed, unnamed, "mine"):
        assert samplers(name) == [thinking, NOT_THINKING], name


def test_the_users_changes_to_an_entry_reach_its_model_by_path_and_no_other(qwen, user_catalogue):
    user_catalogue.write_text('[models."qwen3.8-27b".sampling]\ntop_k = 7\n')
    assert [each[2] for each in samplers(qwen("a.gguf", "Qwen3.8-27B"))] == [7, 7]
    assert [each[2] for each in samplers(qwen("b.gguf", "Qwen3.5-9B", {}))] == [20, 20]


def test_a_fine_tune_keeps_its_own_settings_and_takes_the_rest_from_its_family(qwen):
    path = qwen("tuned.gguf", "Qwen3.8-27B-Tuned", {"general.sampling.temp": 0.3})
    assert samplers(path) == [(0.3, *THINKING[1:]), NOT_THINKING]


def test_an_entrys_own_settings_win_with_thinking_off_too(qwen, user_catalogue):
    user_catalogue.write_text(f'[models.mine]\npath = "{qwen("a.gguf", "Qwen3.8-27B")}"\nsampling.temperature = 0.2\n')
    assert samplers("mine") == [(0.2, *THINKING[1:]), (0.2, *NOT_THINKING[1:])]


def test_another_family_has_llama_cpps_defaults(tiny_llama, tmp_path):
    assert samplers(edited(tiny_llama, tmp_path / "a.gguf", TEMPLATE)) == [(0.8, 0.95, 40, 0.05, 0, 1)] * 2
