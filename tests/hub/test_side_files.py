from pathlib import Path

import pytest

from localspec.hub.resolve import resolve_model

MODEL = "Qwen3.8-27B-UD-Q4_K_XL.gguf"
DFLASH2 = "Qwen3.8-27B-DFlash2-Q4_K_M.gguf"
MTP = "mtp-Qwen3.8-27B-Q4_0.gguf"


def found(folder, model, *others):
    """Later files are larger."""
    for size, name in enumerate((model, *others)):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(bytes(size))
    return [str(Path(draft).relative_to(folder)) for draft in resolve_model(str(folder / model)).drafts]


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        "qwen3.8-27b-mxfp4.gguf",
        "Qwen3.8-27B.Q4_K_M.gguf",
        "Qwen3.8-27B-Q8_0-00002-of-00002.gguf",
        "Qwen3.8-27B-Quark-AWQ-MXFP4-native.gguf",
        "Qwen3.8-27B-iMatrix-NVFP4-MTP.gguf",
    ],
)
def test_published_names_find_their_drafters(tmp_path, model):
    assert found(tmp_path, model, DFLASH2, f"MTP/{MTP}") == [DFLASH2, f"MTP/{MTP}"]


@pytest.mark.parametrize(
    "other",
    [
        "mtp-Qwen3.6-27B-Q8_0.gguf",
        "dflash-Qwen3-Q8_0.gguf",
        "dflash-Qwen3.8-2-Q8_0.gguf",
        "Qwen3.8-27B-Coder-DFlash2-Q8_0.gguf",
        "Qwen3.8-27B-MTP-Q8_0.gguf",
        "mmproj-Qwen3.8-27B-F16.gguf",
        "dspark-Qwen3.8-27B-Q8_0.gguf",
        "mtp-Q8_0.gguf",
        f"{MTP}.part",
        f"{MTP}/inside.txt",
    ],
)
def test_other_files_are_left_alone(tmp_path, other):
    assert found(tmp_path, MODEL, other) == []


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([MTP, "mtp-Qwen3.8-27B-BF16.gguf"], MTP),
        (["Qwen3.8-27B-DFlash-Q4_K_M.gguf", DFLASH2], DFLASH2),
        (["dflash-Qwen3.8-Q4_0.gguf", "dflash-Qwen3.8-27B-Q8_0.gguf"], "dflash-Qwen3.8-27B-Q8_0.gguf"),
        ([f"mtp-Qwen3.8-27B-0000{part}-of-00002.gguf" for part in (2, 1)], "mtp-Qwen3.8-27B-00001-of-00002.gguf"),
    ],
    ids=["smallest", "DFlash2", "closest name", "first part"],
)
def test_one_of_each_kind_is_chosen(tmp_path, others, expected):
    assert found(tmp_path, MODEL, *others) == [expected]


@pytest.mark.parametrize("assistant", ["mtp-gemma-4-31B-it-Q8_0.gguf", "gemma-4-31B-it-assistant.Q8_0.gguf"])
def test_gemma_finds_its_assistant(tmp_path, assistant):
    others = "gemma-4-26B-A4B-it-assistant-Q4_0.gguf", "gemma-4-31B-Assistant-Q4_0.gguf"
    assert found(tmp_path, "gemma-4-31B-it-Q4_K_M.gguf", *others, assistant) == [assistant]


def test_a_drafter_has_no_drafters(tmp_path):
    assert found(tmp_path, DFLASH2, MTP) == []


def test_a_link_to_nothing_is_no_drafter(tmp_path):
    (tmp_path / MTP).symlink_to("deleted")
    assert found(tmp_path, MODEL) == []
