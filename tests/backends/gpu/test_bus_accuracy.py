"""What the rounding of the cards' partial sums adds to a real model's error. `pytest -s` shows the figures."""

import pytest
import torch
from support.gpu_arithmetic import on_the_bus
from support.long_prompts import PROMPTS
from support.passes import mean_kl
from support.real_models import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.full


def all_reduced(bits, cards):
    """A hook for a linear layer whose columns the cards share."""

    def hook(layer, inputs, _):
        parts = zip(inputs[0][0].chunk(cards, 1), layer.weight.chunk(cards, 1), strict=True)
        total = sum(on_the_bus(x @ weight.T, bits) for x, weight in parts)
        return (on_the_bus(total, bits) if cards > 2 else total)[None]

    return hook


@pytest.mark.parametrize("size", ["135M", "360M"])
@pytest.mark.parametrize(("bits", "limit"), [(15, 4e-6), (10, 4e-4)])  # a thousandth and a tenth of the usual limit
@pytest.mark.parametrize("cards", [2, 4])
@torch.inference_mode()
def test_the_bus_adds_little_to_the_error(size, bits, limit, cards):
    model = AutoModelForCausalLM.from_pretrained(folder := checkpoint(size), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(PROMPTS["prose"], return_tensors="pt").input_ids[:, :512]
    exact = model(ids).logits[0].numpy()
    for layer in model.model.layers:
        for summed in (layer.self_attn.o_proj, layer.mlp.down_proj):
            summed.register_forward_hook(all_reduced(bits, cards))
    added = mean_kl(model(ids).logits[0].numpy(), exact)
    print(f"\nSmolLM2-{size}, {bits} bits, {cards} cards: mean KL {added:.2g}")
    assert 0 < added < limit
