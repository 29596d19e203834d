"""A drafter that the user did not name costs a warning when it fails, and one that the user named is an error."""

import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from support.gguf_edit import edited
from support.replies import acceptance, open_engine, reply

from localspec.backends import host
from localspec.backends.cpu.device import CpuDevice
from localspec.cli.main import execute
from localspec.engine.loading.fitting import fit
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufTensor, open_gguf


def with_tensor(make, name="fc.weight"):
    def spoil(source, path):
        edited(source, path, tensors={name: make(open_gguf(source).tensors[name].shape)})

    return spoil


def with_another_vocabulary(source, path):
    tokens = list(open_gguf(source).metadata.strings("tokenizer.ggml.tokens"))
    edited(source, path, {"tokenizer.ggml.tokens": [*tokens[:70], "changed", *tokens[71:]]})


def of_an_unknown_type(shape):
    return GgufTensor("", GGMLQuantizationType.I32, shape, np.zeros(4 * np.prod(shape), np.uint8))


# Each fails at another step: opening, comparing, recording, planning for the device, and the warm-up.
DAMAGE = {
    "is cut short": lambda source, path: path.write_bytes(source.read_bytes()[:-1000]),
    "vocabularies differ": with_another_vocabulary,
    "in the shape": with_tensor(lambda shape: np.zeros((shape[0], 32))),
    "I32": with_tensor(of_an_unknown_type),
    "is not a number": with_tensor(lambda shape: np.full(shape, np.nan), "blk.0.ffn_up.weight"),
}


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copyfile(trained.target_with_mtp, tmp_path / "tiny-F32.gguf")


@pytest.fixture
def drafter(trained, tmp_path):
    """Where the model finds it."""
    return shutil.copyfile(trained.dflash2, tmp_path / "tiny-DFlash2-F32.gguf")


@pytest.fixture
def catalogue(model, tmp_path, monkeypatch):
    """Makes the model an entry called mine, with this drafter. No hub can be reached."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "localspec").mkdir()
    path = tmp_path / "localspec/models.toml"
    return lambda draft: path.write_text(f'[models.mine]\npath = "{model}"\ndraft = ["{draft}"]\n')


def check_runs(engine, trained, drafters, cause):
    [warning], [prompt] = engine.info.warnings, trained.prompts(1, 40)
    assert "is left out" in warning and cause in warning
    assert engine.info.drafters == drafters and "dflash" not in dict(engine.info.drafter_files)
    finished = reply(engine, prompt, max_tokens=40)
    assert list(finished.ids) == trained.continuation(prompt, 40)
    assert "mtp" not in drafters or acceptance(finished) > 0.3


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_drafter_beside_the_model(trained, model, drafter, cause):
    DAMAGE[cause](trained.dflash2, drafter)
    check_runs(open_engine(model, "auto", draft_len=3), trained, ("mtp", "lookup"), cause)
    with pytest.raises(LocalspecError, match=cause):
        open_engine(model, f"mtp,{drafter}")


@pytest.mark.parametrize(
    ("draft", "cause"),
    [("owner/repo:Q8_0", "is not downloaded"), ("/absent.gguf", "absent.gguf"), ("absent", "no model called")],
)
def test_a_drafter_of_the_catalogue_that_cannot_be_had(trained, catalogue, capfd, draft, cause):
    catalogue(draft)
    check_runs(open_engine("mine", "auto", draft_len=3), trained, ("mtp", "lookup"), cause)
    for command in (["run", "mine", "3", "-n", "2"], ["pull", "mine"], ["fit", "mine"]):
        assert execute(command) == 0
        assert f"Warning: The drafter {draft} " in capfd.readouterr().err
    assert execute(["run", "mine", "3", "--draft", draft]) != 0
    assert cause in capfd.readouterr().err


def test_a_drafter_that_does_not_fit(trained, model, drafter, monkeypatch):
    without = fit(EngineOptions(str(model), draft="mtp,lookup", context=1024)).total_bytes
    monkeypatch.setattr(host, "available_memory", lambda: without)
    check_runs(open_engine(model, "auto", draft_len=3), trained, ("mtp", "lookup"), "Not enough memory")
    planned = fit(EngineOptions(str(model), context=1024))
    assert (planned.fits, planned.total_bytes, len(planned.warnings)) == (True, without, 1)
    with pytest.raises(LocalspecError, match="Not enough memory"):
        open_engine(model, f"mtp,{drafter}")


def test_a_drafter_that_fails_only_as_it_loads(trained, model, drafter, monkeypatch):
    shutil.copyfile(trained.target, model)
    load = CpuDevice.load
    monkeypatch.setattr(CpuDevice, "load", lambda *arguments: (drafter.write_bytes(b""), load(*arguments)))
    check_runs(open_engine(model, "auto"), trained, ("lookup",), "changed while it was being read")


def test_a_fault_of_the_model_is_never_blamed_on_a_drafter(trained, model, drafter, monkeypatch):
    with_tensor(of_an_unknown_type, "blk.0.ffn_up.weight")(trained.target_with_mtp, model)
    with pytest.raises(LocalspecError, match="I32"):
        open_engine(model, "auto")
    shutil.copyfile(trained.target_with_mtp, model)
    load = CpuDevice.load
    monkeypatch.setattr(CpuDevice, "load", lambda *arguments: (model.write_bytes(b""), load(*arguments)))
    with pytest.raises(LocalspecError, match=f"{model.name} changed"):
        open_engine(model, "auto")


def test_a_sound_drafter_is_kept(model, drafter):
    info = open_engine(model, "auto").info
    assert (info.drafters, info.warnings) == (("mtp", drafter.stem, "lookup"), ())
