"""What Granite's checkpoints have beyond Llama's: four multipliers, and other names for their experts."""

from localspec.gguf.convert.parts import Experts
from localspec.gguf.convert.settings import Keys, Settings

_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def granite_scales(config: Settings) -> Keys:
    return {key: config.positive(option, 1.0) for key, option in _SCALES.items()}


class GraniteExperts(Experts):
    router = "block_sparse_moe.router.layer.weight"
    gate_up = "block_sparse_moe.input_linear.weight"
    down = "block_sparse_moe.output_linear.weight"
