import pytest
from support.gguf_edit import edited, with_noisy_output
from support.tiny_models import make_gguf

from localspec.gguf.dequantize import decode_rows
from localspec.gguf.reader import open_gguf


@pytest.fixture(scope="session")
def tiny_draft(tiny_llama, tmp_path_factory):
    return with_noisy_output(tiny_llama, tmp_path_factory.mktemp("tiny-draft") / "draft.gguf")


@pytest.fixture(scope="session")
def useless_draft(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("useless-draft"), "llama", "Q4_0", seed=9)


@pytest.fixture(scope="session")
def wrong_draft(tiny_llama, tmp_path_factory):
    """It proposes the target's least likely token. An unrelated model is right by luck, on some instruction sets."""
    norm = decode_rows(open_gguf(tiny_llama).tensors["output_norm.weight"])
    path = tmp_path_factory.mktemp("wrong-draft") / "draft.gguf"
    return edited(tiny_llama, path, tensors={"output_norm.weight": -norm})
