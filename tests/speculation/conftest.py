import numpy as np
import pytest
from support.gguf_edit import edited
from support.tiny_models import make_gguf

from localspec.files.decoding import decode_rows
from localspec.files.gguf_file import open_gguf


@pytest.fixture(scope="session")
def tiny_draft(tiny_llama, tmp_path_factory):
    """tiny_llama with noise in its last norm: right about three times in four."""
    norm = decode_rows(open_gguf(tiny_llama).tensors["output_norm.weight"])
    noisy = norm + 0.2 * np.random.default_rng(0).standard_normal(len(norm))
    return edited(
        tiny_llama, tmp_path_factory.mktemp("tiny-draft") / "draft.gguf", tensors={"output_norm.weight": noisy}
    )


@pytest.fixture(scope="session")
def useless_draft(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("useless-draft"), "llama", "Q4_0", seed=9)
