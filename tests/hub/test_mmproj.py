"""Finding a model's vision tower: on this disk, and at the mock hub."""

import json
import shutil
import time

import pytest
from hub.mock_hub import REPO, answer
from hub.other_runners import home  # noqa: F401
from hub.test_download import FILE, MODEL, hub, serve_checkpoint  # noqa: F401
from huggingface_hub import constants
from safetensors.torch import load_file, save

from localspec.errors import LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.hub.cache import cache_folder
from localspec.hub.catalogue import load_catalogue
from localspec.hub.mmproj import find_mmproj
from localspec.hub.resolve import resolve_model

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("hub")
TOWER, QWEN = "mmproj-F16.gguf", "Qwen3.8-27B-UD-Q4_K_XL.gguf"


def find(name, choice="auto", progress=lambda *_: None, **options):
    return find_mmproj(resolve_model(str(name)), choice, progress, **options)


def folder_of(home, *names):
    return [home.put(f"models/{name}") for name in names]


@pytest.mark.parametrize(
    "names",
    [  # the model, its tower, and what else lies there
        (QWEN, "mmproj-Qwen3.8-27B-Q8_0.gguf", TOWER, "mmproj-Qwen3.5-4B-F16.gguf", "Qwen3.5-4B-Q8_0.gguf"),
        ("Qwen_Qwen3.5-4B-Q4_K_M.gguf", "mmproj-Qwen_Qwen3.5-4B-f16.gguf", "mmproj-Qwen_Qwen3.5-4B-bf16.gguf"),
        ("Tuned.i1-Q4_K_M.gguf", "Tuned.mmproj-Q8_0.gguf", "Tuned.mmproj-f32.gguf", "Other.Q8_0.gguf"),
        (QWEN, TOWER, "mmproj-BF16.gguf", "Qwen3.8-27B-Q8_0.gguf", "Qwen3.8-27B-DFlash2-Q4_K_M.gguf", "mtp-x.gguf"),
        (QWEN, "mmproj-BF16.gguf", "mmproj-Q8_0.gguf", "mmproj-F32.gguf"),
        (QWEN, "mmproj-model-f16.gguf"),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", TOWER, "Q8_0/m-Q8_0-00002-of-00002.gguf", "BF16/m-BF16.gguf"),
        ("m-Q8_0-v2.gguf", "mmproj-m-Q8_0-v2-F16.gguf", "mmproj-m-Q8_0-v1-F16.gguf"),
    ],
)
def test_a_local_model_finds_its_own(home, hub, names):
    model, tower, *_ = folder_of(home, *names)
    assert find(model) == tower and hub.requests == 0


@pytest.mark.parametrize("names", [(QWEN, "mmproj-Qwen3.5-27B-F16.gguf"), ("tuned/m-Q8_0.gguf", TOWER)])
def test_another_models_is_not_taken(home, names):
    assert find(folder_of(home, *names)[0]) is None


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ((QWEN, TOWER, "gemma-4-31B-it-Q8_0.gguf"), "such as gemma-4"),
        ((f"Q4_K_XL/{QWEN}", TOWER, "Q8_0/other-Q8_0.gguf"), "such as other"),
        ((QWEN, "mmproj-Qwen3.8-F16.gguf"), "has another name"),
    ],
)
def test_one_in_doubt_names_a_cure_that_works(home, names, cause):
    model, tower, *_ = folder_of(home, *names)
    with pytest.raises(LocalspecError, match=f"{cause}.*--mmproj, or rename it (mmproj-Qwen3.8-27B-F16.gguf)"):
        find(model)
    assert find(model, str(tower)) == tower
    assert tower.rename(tower.with_name("mmproj-Qwen3.8-27B-F16.gguf")) == find(model)


def test_other_runners_towers_are_used_where_they_lie(home, hub):
    model, tower = (home.lm_studio(f"o/M-GGUF/{name}") for name in ("M-Tuned-Q8_0.gguf", "mmproj-M-BF16.gguf"))
    assert find("o/M-GGUF:Q8_0") == find(model) == find(model, "o/M-GGUF:mmproj-M-BF16.gguf") == tower
    for name in ("A-GGUF_a-Q8_0", "B-GGUF_b-Q8_0"):
        home.put(f"../cache/llama.cpp/o_{name}.gguf")
    towers = [home.put(f"../cache/llama.cpp/o_{name}-GGUF_{TOWER}") for name in "AB"]
    assert [find(f"o/{name}-GGUF:Q8_0") for name in "AB"] == [each.resolve() for each in towers]
    home.ollama("sees/4b", b"one", projector=b"its tower")
    home.ollama("hf.co/o/C-GGUF/Q8_0", b"two", projector=b"another")
    home.ollama("blind/4b", b"three")
    assert [find(name).read_bytes() for name in ("sees:4b", "o/C-GGUF:Q8_0")] == [b"its tower", b"another"]
    assert find("blind:4b") is None and hub.requests == 0


@pytest.mark.parametrize(
    "towers", [(TOWER, "mmproj-BF16.gguf"), ("mmproj-odd-f16.gguf", "mmproj-odd-f32.gguf"), ("mmproj/m.mmproj.gguf",)]
)
def test_a_repositorys_is_downloaded_once(hub, towers):
    hub.files |= {name: name.encode() for name in towers}
    steps = []
    assert find(MODEL, fetch=False) is None and [name for name, _ in hub.transfers] == [FILE]
    path = find(MODEL, progress=lambda *step: steps.append(step))
    assert path.read_text() == towers[0] and steps[-1][:2] == ("download", f"{MODEL}'s vision tower")
    hub.requests = 0
    assert find(MODEL) == find(MODEL, fetch=False) == find(resolve_model(MODEL).path) == path and hub.requests == 0


def test_answers_that_cannot_be_kept_are_asked_for_again(hub, tmp_path):
    hub.files = {FILE: b"model", TOWER: b"tower"}
    (folder := tmp_path / "data/localspec").mkdir(parents=True)
    (folder / "answers").touch()
    assert find(f"hf.co/{REPO}").read_text() == "tower"


def test_a_repository_of_several_models_pairs_them(hub):
    hub.files = {name: name.encode() for name in ("a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-b-F16.gguf")}
    assert find(f"{REPO}:b-Q8_0.gguf").name == "mmproj-b-F16.gguf" and find(f"{REPO}:a-Q8_0.gguf") is None


def test_it_is_of_the_models_revision_while_the_hub_has_that(hub):
    resolve_model(MODEL)
    asked = []
    hub.faults["listing"].append(
        lambda it: (asked.append(it.path), answer(404, {"X-Error-Code": "RevisionNotFound"})(it))
    )
    hub.files[TOWER], hub.commit = b"tower", "b" * 40
    assert find(MODEL).parent.name == "b" * 40 and "a" * 40 in asked[0]


def test_that_a_repository_has_none_is_remembered_until_a_pull(hub):
    assert find(MODEL) is None
    hub.files[TOWER], hub.requests = b"tower", 0
    assert find(MODEL) is None and hub.requests == 0
    assert find(MODEL, insist=True).read_bytes() == b"tower"


def test_a_hub_that_fails_gets_one_try_a_day(hub, monkeypatch):
    resolve_model(MODEL)
    hub.files[TOWER], hub.requests = b"tower", 0
    hub.faults["listing"].append(answer(503))
    with pytest.raises(LocalspecError, match=f"503.*localspec pull {MODEL}"):
        find(MODEL)
    assert find(MODEL) is None and (hub.requests, hub.waits) == (1, [])
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr("time.time", lambda: tomorrow)
    assert find(MODEL).read_bytes() == b"tower"


def test_offline_it_is_quietly_absent(hub, monkeypatch):
    hub.files[TOWER] = b"tower"
    resolve_model(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find(MODEL) is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert find(MODEL)


def test_a_damaged_download_is_not_used(hub):
    hub.files[TOWER] = b"tower"
    resolve_model(MODEL)
    hub.corrupts = True
    with pytest.raises(LocalspecError, match="localspec pull"):
        find(MODEL)
    assert find(MODEL) is None


def test_a_named_one_may_be_on_the_hub(home, hub):
    [model], hub.files["eyes.gguf"] = folder_of(home, QWEN), b"tower"
    with pytest.raises(LocalspecError, match="not on this disk"):
        find(model, f"{REPO}:eyes.gguf", fetch=False)
    for name in (f"{REPO}:F16", "qwen3.8-27b", "smollm2-135m"):
        with pytest.raises(LocalspecError, match="names a model, and no vision tower"):
            find(model, name)
    assert hub.requests == 0 and find(model, f"{REPO}:eyes.gguf").read_bytes() == b"tower"


def test_an_entry_names_its_own_or_none(home, hub, user_catalogue):
    model, _ = folder_of(home, QWEN, TOWER)
    hub.files |= {TOWER: b"found", "mmproj-Q8_0.gguf": b"named"}
    (own := user_catalogue.with_name("eyes.gguf")).write_bytes(b"own")
    local, remote = f'path = "{model}"', f'repo = "{REPO}"\ntype = "Q8_0"'
    entries = [(local, "eyes.gguf"), (local, "None"), (local, "gone.gguf"), (remote, f"{REPO}:mmproj-Q8_0.gguf")]
    user_catalogue.write_text("".join(f'[models.m{n}]\n{a}\nmmproj = "{b}"\n' for n, (a, b) in enumerate(entries)))
    assert (find("m0"), find("m1"), find("m3").read_bytes()) == (own, None, b"named")
    with pytest.raises(LocalspecError, match=r"gone\.gguf does not exist"):
        find("m2")


def test_an_entry_keeps_its_tower_only_with_its_repository(user_catalogue):
    def overridden(keys):
        user_catalogue.write_text(f'version = 1\n[models."qwen3.8-27b-mxfp4"]\n{keys}')
        entry = load_catalogue().entries["qwen3.8-27b-mxfp4"]
        return bool(entry.mmproj), entry.mmproj_size_bytes

    assert overridden('type = "Q8_0"') == (True, 927_607_488)
    assert overridden('path = "tuned.gguf"') == overridden('mmproj = "auto"') == (False, None)


def test_a_checkpoints_is_converted_after_its_model(hub, seeing):
    serve_checkpoint(hub, seeing.checkpoint)
    assert find(MODEL, fetch=False) is None
    hub.requests = 0
    path = find(MODEL)
    assert open_gguf(path).tensors.keys() == open_gguf(seeing.mmproj).tensors.keys() and hub.requests == 0
    assert find(f"{REPO}:Q4_0", fetch=False) == find(resolve_model(MODEL).path) == path


def test_of_a_deleted_checkpoint_a_pull_fetches_only_the_towers_shard(hub, seeing):
    serve_checkpoint(hub, seeing.checkpoint)
    tensors = load_file(seeing.checkpoint / "model.safetensors")
    shards = {name: f"{'tower' if 'visual' in name else 'text'}.safetensors" for name in tensors}
    del hub.files["model.safetensors"]
    hub.files |= {it: save({key: tensors[key] for key in shards if shards[key] == it}) for it in {*shards.values()}}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    resolve_model(MODEL)
    shutil.rmtree(cache_folder())
    hub.transfers.clear()
    assert find(MODEL) is None and hub.transfers == []
    assert find(MODEL, insist=True).is_file()
    assert [name for name, _ in hub.transfers if not name.endswith(("json", "jinja"))] == ["tower.safetensors"]
