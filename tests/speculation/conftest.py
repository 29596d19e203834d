import pytest
from support.gguf_edit import with_noisy_output
from support.tiny_models import make_gguf


@pytest.fixture(scope="session")
def tiny_draft(tiny_llama, tmp_path_factory):
    return with_noisy_output(tiny_llama, tmp_path_factory.mktemp("tiny-draft") / "draft.gguf")


@pytest.fixture(scope="session")
def useless_draft(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("useless-draft"), "llama", "Q4_0", seed=9)
