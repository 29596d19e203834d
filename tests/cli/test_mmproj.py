"""The vision tower in pull, list, show, rm, fit and convert."""

import json
import shutil
from pathlib import Path

import pytest
from hub.mock_hub import REPO
from hub.test_download import FILE, MODEL, hub, serve_checkpoint  # noqa: F401
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json
from support.gguf_edit import edited
from support.replies import open_engine

from localspec.gguf.reader import open_gguf
from localspec.gguf.synthetic.writer import write_synthetic_model
from localspec.hub.cache import cache_folder
from localspec.hub.fetch import converted_folder

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("hub")
TOWER = "mmproj-F16.gguf"


@pytest.fixture
def repo(hub, seeing):
    model = seeing.path.read_bytes()
    hub.files = {FILE: model, "m-Q4_0.gguf": model + bytes(32), TOWER: seeing.mmproj.read_bytes()}
    return hub


def printed(cli, *line):
    return json.loads(cli(*line, "--json").out)


def installed(cli):
    return {each["name"]: each for each in printed(cli, "list") if each["path"]}


def test_pull_list_and_show(cli, repo):
    [model] = cli("pull", MODEL, "--no-mmproj").out.split()
    assert "vision" not in printed(cli, "show", MODEL)["capabilities"]
    assert "not counted" in cli("fit", MODEL).err and len(repo.transfers) == 1
    again, tower = cli("pull", MODEL).out.split()
    assert again == model and Path(tower).read_bytes() == repo.files[TOWER]
    shown, [row] = printed(cli, "show", MODEL), installed(cli).values()
    assert "vision" in shown["capabilities"] and shown["mmproj"] == row["mmproj"] == tower
    assert (row["size_bytes"], row["mmproj_size_bytes"]) == (len(repo.files[FILE]), len(repo.files[TOWER]))
    assert tower in cli("show", MODEL).out


def test_pull_leaves_a_tower_that_would_not_run(cli, repo, tiny_llama):
    repo.files[FILE] = tiny_llama.read_bytes()
    assert len(cli("pull", MODEL).out.split()) == len(repo.transfers) == 1


def test_loading_fetches_it_only_if_it_may(repo):
    with open_engine(MODEL, mmproj="auto", fetch_drafters=False, context=256) as engine:
        blind = engine.info
    assert not blind.warnings and len(repo.transfers) == 1
    with open_engine(MODEL, mmproj="auto", context=256) as engine:
        assert not engine.info.warnings and engine.info.memory_bytes > blind.memory_bytes


@pytest.mark.parametrize("converted", [False, True])
def test_rm_takes_it_with_its_last_model(cli, repo, seeing, converted):
    if converted:
        serve_checkpoint(repo, seeing.checkpoint)
    tower = Path(cli("pull", MODEL).out.split()[1])
    cli("pull", f"{REPO}:Q4_0")
    assert len(installed(cli)) == 2
    assert cli("rm", MODEL, "-y").status == 0 and tower.is_file()
    assert tower.name in cli("rm", f"{REPO}:Q4_0", "-y").err
    assert [*cache_folder().glob("*/blobs/*"), *converted_folder().glob("*/*.gguf")] == []


def test_rm_leaves_one_that_an_entry_of_another_model_names(cli, repo, seeing, user_catalogue):
    user_catalogue.write_text(f'[models.mine]\npath = "{seeing.path}"\nmmproj = "{REPO}:{TOWER}"')
    tower = Path(cli("pull", MODEL).out.split()[1])
    assert cli("rm", MODEL, "-y").status == 0 and tower.is_file()
    assert cli("rm", f"{REPO}:{TOWER}", "-y").status == 0 and not tower.exists()


def test_show_says_why_a_tower_is_not_used(cli, seeing, tmp_path):
    edited(seeing.mmproj, tmp_path / TOWER, {"clip.projector_type": "gemma3"})
    shown = cli("show", shutil.copy(seeing.path, tmp_path))
    assert "  vision\n" not in shown.out and "sees no images" in shown.err and "gemma3" in shown.err


def test_fit_counts_what_loading_takes(cli, seeing, tmp_path):
    model = shutil.copy(seeing.path, tmp_path)
    shutil.copy(seeing.mmproj, tmp_path / TOWER)
    found, without = (printed(cli, "fit", model, "-c", 512, *flags) for flags in ([], ["--no-mmproj"]))
    assert without["vision"] is None and found["places"][0]["vision_bytes"] == found["vision"]["size_bytes"] > 0
    with open_engine(model, "auto", mmproj="auto", context=512) as engine:
        assert engine.info.memory_bytes == found["total_bytes"]
    assert "from 1 to" in cli("fit", "qwen3.5-4b", "--image-max-tokens", 0).refusal()
    assert "not known" in cli("fit", model, "-mm", f"{REPO}:{TOWER}").refusal()


@pytest.mark.parametrize(("context", "words"), [(32768, "resident, in 1.2"), (0, "streamed from 0.9")])
def test_fit_estimates_a_tower_that_is_not_on_disk(cli, hub, tmp_path, user_catalogue, context, words):
    for kind in ("UD-Q4_K_XL", "mmproj-F16"):
        write_synthetic_model(tmp_path / f"{kind}.gguf", kind)
    model, flags = tmp_path / "UD-Q4_K_XL.gguf", ("--cards", 1, "-c", context, "--draft", "none")
    user_catalogue.write_text(f'[models.m]\npath = "{model}"\nmmproj = "{REPO}:{TOWER}"\nmmproj_size_bytes = 927607488')
    planned, estimated = (printed(cli, "fit", name, *flags) for name in (model, "m"))
    assert (planned["estimated"], estimated["estimated"], estimated["download_bytes"]) == (False, True, 927_607_488)
    assert estimated["vision"].pop("place") == planned["vision"].pop("place")
    assert estimated["vision"] == pytest.approx(planned["vision"], rel=0.05)
    assert words in cli("fit", "m", *flags).out and hub.requests == 0


def test_fit_adds_the_tower_to_a_catalogue_entrys_download(cli):
    found, without = (printed(cli, "fit", "qwen3.8-27b", "--cards", 1, *flags) for flags in ([], ["--no-mmproj"]))
    assert found["download_bytes"] - without["download_bytes"] == 927_607_488
    assert found["context"] == without["context"] and found["vision"]["streamed_bytes"]


def test_an_entrys_limits_give_way_to_the_command_line(cli, user_catalogue):
    def size(*flags):
        return printed(cli, "fit", "qwen3.8-27b", "--cards", 2, *flags)["vision"]["size_bytes"]

    usual = size()
    user_catalogue.write_text('[models."qwen3.8-27b"]\nimage_min_tokens = 1024\nimage_max_tokens = 8192')
    assert size("--image-max-tokens", 512) < usual < size()


def test_convert_writes_it_where_it_is_found(cli, seeing, tiny_llama, tmp_path):
    def convert(name, *flags):
        return cli("convert", seeing.checkpoint, "-o", tmp_path / name, *flags)

    first, tower = convert("a-Q8_0.gguf"), tmp_path / "mmproj-a-F16.gguf"
    [model] = first.out.split()
    assert f"is {tower}.\n" in first.err and printed(cli, "show", model)["mmproj"] == str(tower)
    written = tower.stat().st_ino
    assert "there already" in convert("a-Q4_0.gguf").err and tower.stat().st_ino == written
    assert convert("a-Q4_0.gguf", "--force").status == 0 and tower.stat().st_ino != written
    assert convert("b.gguf", "--no-mmproj").status == 0 and not list(tmp_path.glob("mmproj-b*"))
    assert convert("b.gguf", "--outtype", "f32", "--force").status == 0
    assert open_gguf(tmp_path / "mmproj-b-F32.gguf").tensors["mm.0.weight"].type.name == "F32"
    assert "will be taken for its own" in cli("convert", tiny_llama.parent, "-o", model, "--force").err


@pytest.mark.parametrize("broken", ["settings", "visual", "language_model"])
def test_convert_writes_both_files_or_neither(cli, seeing, tmp_path, broken):
    checkpoint = shutil.copytree(seeing.checkpoint, tmp_path / "checkpoint")
    if broken == "settings":
        settings = json.loads((checkpoint / "config.json").read_text())["vision_config"]
        edit_json(checkpoint / "config.json", vision_config=settings | {"hidden_act": "relu"})
    else:
        tensors = load_file(weights := checkpoint / "model.safetensors")
        name = next(name for name in tensors if broken in name and "mlp" in name and name.endswith("weight"))
        save_file(tensors | {name: tensors[name] * float("nan")}, weights)
    line, in_tower = ("convert", checkpoint, "-o", tmp_path / "out/a.gguf"), broken != "language_model"
    refused = cli(*line)
    assert refused.status == 1 and ("--no-mmproj" in refused.err) == in_tower and not [*tmp_path.glob("out/*")]
    assert (cli(*line, "--no-mmproj").status == 0) == in_tower
