"""What the rounding of two cards' partial sums adds to a real model's error. `pytest -s` shows the figures."""

import pytest
import torch
from support.gpu_arithmetic import on_the_bus
from support.long_prompts import PROMPTS
from support.passes import mean_kl
from support.real_models import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.full


def all_reduced(bits):
    """A hook for a linear layer whose columns two cards share."""

    def hook(layer, inputs, _):
        halves = zip(inputs[0][0].chunk(2, 1), layer.weight.chunk(2, 1), strict=True)
        return sum(on_the_bus(x @ weight.T, bits) for x, weight in halves)[None]

    return hook


@pytest.mark.parametrize("size", ["135M", "360M"])
@pytest.mark.parametrize(("bits", "limit"), [(15, 4e-6), (10, 4e-4)])  # a thousandth and a tenth of the usual limit
@torch.inference_mode()
def test_the_bus_adds_little_to_the_error(size, bits, limit):
    model = AutoModelForCausalLM.from_pretrained(folder := checkpoint(size), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(PROMPTS["prose"], return_tensors="pt").input_ids[:, :512]
    exact = model(ids).logits[0].numpy()
    for layer in model.model.layers:
        for summed in (layer.self_attn.o_proj, layer.mlp.down_proj):
            summed.register_forward_hook(all_reduced(bits))
    added = mean_kl(model(ids).logits[0].numpy(), exact)
    print(f"\nSmolLM2-{size}, {bits} bits: mean KL {added:.2g}")
    assert 0 < added < limit
