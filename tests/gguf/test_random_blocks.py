import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from localspec.gguf.dequantize import decode_rows
from localspec.gguf.random_blocks import FLOAT_TYPES, WEIGHT_TYPES, random_weight

QUANTIZED_TYPES = [kind for kind in WEIGHT_TYPES if kind not in FLOAT_TYPES]


@pytest.mark.parametrize("inputs", [256, 17408])
@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_a_matrix_has_unit_gain(kind, inputs):
    outputs = 200_000 // inputs
    values = decode_rows(random_weight(kind, outputs, inputs, np.random.default_rng(1))) * inputs**0.5
    assert values.shape == (outputs, inputs)
    assert abs(values.mean()) < 0.1
    assert values.std() == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("kind", QUANTIZED_TYPES, ids=lambda kind: kind.name)
def test_a_fill_leaves_only_the_scales_random(kind, fill):
    weight = random_weight(kind, 32, 256, np.random.default_rng(0), fill)
    blocks = weight.data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    assert 1 <= (blocks != fill).any(axis=0).sum() <= 4
    assert np.abs(decode_rows(weight)).max() < 2


def test_rows_are_whole_blocks():
    with pytest.raises(ValueError, match="whole Q4_K blocks"):
        random_weight(Type.Q4_K, 2, 128, np.random.default_rng(0))
