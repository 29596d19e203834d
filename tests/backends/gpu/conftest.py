import functools

import pytest
from support.tiny_models import make_gguf

# Narrow enough for the emulator, with an odd number of key heads to share.
SMALL = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 32}
SHAPES = {
    "llama": SMALL
    | {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96, "mlp_bias": True, "attention_bias": True},
    "qwen35": SMALL | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "mtp": True},
}
SHAPES["qwen35moe"] = SHAPES["qwen35"] | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A function from a family to the path of a file."""

    @functools.cache
    def make(family, weight_type="Q8_0"):
        return make_gguf(tmp_path_factory.mktemp(family), family, weight_type, **SHAPES[family])

    return make
