import dataclasses
import re
from pathlib import Path

import pytest

from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError
from localspec.hub.catalogue import Entry, load_catalogue
from localspec.hub.resolve import ResolvedModel, resolve_model
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo

USER_FILE = """\
version = 1
default = "Mine"

[models.Mine]
path = "~/my models/café.gguf"
draft = ["drafts/small one.gguf", "smollm2-135m", "owner/repo:small.gguf"]
context = 4096

[models.Mine.sampling]
temperature = 1
top_k = 20
"""


def test_the_default_is_packaged_and_every_draft_is_an_entry():
    entries = load_catalogue().entries
    assert entries[load_catalogue().default].drafts == ("smollm2-135m",)
    assert {draft for entry in entries.values() for draft in entry.drafts} <= entries.keys()


def test_qwen_entries_change_their_sampling_when_thinking_is_off(user_catalogue):
    (user_catalogue.parent / "mine.gguf").touch()
    user_catalogue.write_text("""
[models."qwen3.8-27b"]
path = "mine.gguf"
sampling_without_thinking.temperature = 0.5
""")
    model = resolve_model("Qwen3.8-27B")
    assert (model.drafts, model.context) == (("qwen3.8-27b-dflash2",), 262144)
    assert (model.sampling["temperature"], model.sampling["top_p"], model.sampling["top_k"]) == (1, 0.95, 20)
    assert model.sampling_without_thinking == {"temperature": 0.5, "top_p": 0.8, "presence_penalty": 1.5}


def test_a_known_revision_is_kept_only_for_its_own_file(user_catalogue):
    user_catalogue.write_text('[models."qwen3.8-27b"]\ncontext = 9\n[models."qwen3.8-27b-q6"]\ntype = "Q8_0"')
    entries = load_catalogue().entries
    assert len(entries["qwen3.8-27b"].source.known_revision) == 40
    assert entries["qwen3.8-27b-q6"].source.known_revision is None


def test_sampling_keys_are_the_fields_of_a_request():
    fields = {field.name for field in dataclasses.fields(Sampling)}
    assert SAMPLER_SETTINGS.keys() == fields - {"logit_bias", "seed_offset"}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_users_file_as_editors_save_it(user_catalogue, tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = tmp_path / "my models/café.gguf"
    model.parent.mkdir()
    model.touch()
    user_catalogue.write_text(USER_FILE, encoding, newline=newline)
    drafts = (str(user_catalogue.parent / "drafts/small one.gguf"), "smollm2-135m", "owner/repo:small.gguf")
    expected = ResolvedModel(model, drafts, 4096, {"temperature": 1, "top_k": 20}, name="mine", path=model)
    assert resolve_model(load_catalogue().default) == expected


def test_an_override_keeps_the_keys_that_it_leaves_out(user_catalogue):
    user_catalogue.write_text("""
[models."smollm2-1.7b"]
type = "q4_0"
[models.smollm2-360m]
repo = "owner/repo"
file = "a/b.gguf"
revision = "v2"
draft = []
[models.smollm2-135m]
path = "small.gguf"
""")
    assert load_catalogue().entries == load_catalogue().entries | {
        "smollm2-1.7b": Entry(
            HubCheckpoint(Repo("HuggingFaceTB/SmolLM2-1.7B-Instruct"), "Q4_0"), ("smollm2-135m",), 8192
        ),
        "smollm2-360m": Entry(HubGguf(Repo("owner/repo", "v2"), "a/b.gguf"), context=8192),
        "smollm2-135m": Entry(user_catalogue.parent / "small.gguf", context=8192),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version = 2", "Upgrade localspec"),
        ("[model.a]", "model is not a known key. Did you mean models?"),
        ("[models.a]\npath = a.gguf", "line 2"),
        ("version = 2\nnew = 1", "Upgrade localspec"),
        ("version = '1'", "version should be a whole number"),
        ("default = ' '", "default is empty"),
        ("models.a = 3", "models.a should be a table, not 3"),
        ("[models.smollm2-135m]\ncontext = 8.0", "context should be a whole number"),
        ("[models.smollm2-135m.sampling]\ntop_p = '1'", "top_p should be a number, not '1'"),
        ("[models.smollm2-135m.sampling]\ntop_p = true", "top_p should be a number"),
        ("[models.'qwen3.5-2b']\nfile = 1", "models.'qwen3.5-2b'.file should be text in quotes, not 1"),
        ("models = 3", "models should be a table"),
        ("[models.smollm2-135m]\ncontxt = 1", "models.smollm2-135m.contxt is not a known key. Did you mean context?"),
        ("[models.smollm2-135m]\ncontext = '8k'", "context should be a whole number, not '8k'"),
        ("[models.smollm2-135m]\ncontext = true", "context should be a whole number"),
        ("[models.smollm2-135m]\ncontext = 0", "context should be at least 1"),
        ("[models.smollm2-135m]\ndraft = [1]", "draft should be a list"),
        ("[models.smollm2-135m]\ntype = 'Q4_K_M'", "type should be one of F32"),
        ("[models.smollm2-135m]\nfile = 'a.gguf'", "file does not apply"),
        ("[models.smollm2-135m.sampling]\ntemprature = 1", "Did you mean temperature?"),
        ("[models.smollm2-135m.sampling]\ntop_p = 95", "sampling.top_p should be at most 1, not 95."),
        ("[models.smollm2-135m.sampling]\ntemperature = 500", "sampling.temperature should be at most 100"),
        (f"[models.smollm2-135m.sampling]\nmin_p = {10**400}", "sampling.min_p should be at most 1"),
        ("[models.smollm2-135m.sampling]\ntemperature = nan", "should be a finite number"),
        ("[models.smollm2-135m.sampling_without_thinking]\ntop_k = -1", "thinking.top_k should be at least 0"),
        ("[models.qwen3.5-0.8b]\ncontext = 1", 'Write [models."qwen3.5-0.8b"]'),
        ("[models.qwen3.5-2b]\ncontext = 1", 'Write [models."qwen3.5-2b"]'),
        ("[models.smollm2-1.7b]\ncontext = 1", 'Write [models."smollm2-1.7b"]'),
        ("[models.a]\ncontext = 1", "a path, a repo or a checkpoint"),
        ("[models.a]\npath = 'a'\nrepo = 'b/c'", "repo cannot be used together with path"),
        ("[models.a]\nrepo = 'b/c'", "either a file or a type"),
        ("[models.a]\nrepo = '../c'\ntype = 'F16'", "owner/name"),
        ("[models.a]\npath = 'a'\n[models.A]\npath = 'b'", "models.A needs another name"),
    ],
)
def test_a_mistake_is_named_with_its_file(user_catalogue, content, message):
    user_catalogue.write_text(content)
    with pytest.raises(LocalspecError, match=f"^{re.escape(str(user_catalogue))}.*{re.escape(message)}.*$"):
        load_catalogue()


def test_a_path_is_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for written, name in [("a b.gguf", "a b"), ("no-suffix", "no-suffix"), ("big-00002-of-00003.gguf", "big")]:
        Path(written).touch()
        assert resolve_model(written) == ResolvedModel(tmp_path / written, name=name, path=tmp_path / written)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smollm2-1.7", "Did you mean smollm2-1.7b?"),
        ("", "Choose from granite-3.1-1b-a400m, qwen3-"),
        ("x" * 5000, "Choose from granite-3.1-1b-a400m, qwen3-"),
        ("models/absent.gguf", "absent.gguf does not exist"),
        (".", "is a folder"),
        ("owner/repo", "as in owner/repo:Q8_0"),
        ("smollm2-135m:Q3_K", "cannot be converted to 'Q3_K'"),
        ("smollm2-135m:", "lacks a weight type"),
    ],
    ids=lambda value: value[:20],
)
def test_a_name_that_is_no_model_gets_advice(name, message):
    with pytest.raises(LocalspecError, match=re.escape(message)):
        resolve_model(name)
