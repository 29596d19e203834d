"""SmolLM2-135M-Instruct, downloaded once into the hub's standard cache."""

import functools
from pathlib import Path

import pytest

from localspec.files.convert import convert_checkpoint

SMOLLM_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smollm_checkpoint():
    """The checkpoint's folder."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM_REPO, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


@pytest.fixture(scope="session")
def smollm_gguf(smollm_checkpoint, tmp_path_factory):
    """A function from a weight type to the path of a GGUF, converted once a session."""
    folder = tmp_path_factory.mktemp("smollm")

    @functools.cache
    def convert(weight_type):
        output = folder / f"smollm2-135m-{weight_type.lower()}.gguf"
        convert_checkpoint(smollm_checkpoint, output, weight_type)
        return output

    return lambda weight_type: convert(weight_type.upper())
