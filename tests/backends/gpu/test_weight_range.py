"""A GPU forms weights in f16. A matrix that f16 cannot hold is refused, and any other is multiplied rightly."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.passes import SIXTEEN_BIT_LIMIT, Rows, as_tensor, relative_error

from localspec.backends.gpu import packing
from localspec.errors import LocalspecError
from localspec.gguf.dequantize import decode_rows
from localspec.gguf.random_blocks import FLOAT_TYPES, WEIGHT_TYPES, random_blocks
from localspec.gguf.reader import GgufTensor
from localspec.program.draft_head import DraftHead
from localspec.program.operands import Matrix

WIDTH = 256
# NVFP4's scales are bytes, all of which fit.
WIDE_TYPES = [kind for kind in WEIGHT_TYPES if kind != Type.NVFP4]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.name)


def weight_of(kind, deviation, rows=2, fill=None):
    count = rows * WIDTH // gguf.GGML_QUANT_SIZES[kind][0]
    with np.errstate(all="ignore"):
        blocks = random_blocks(kind, count, deviation, np.random.default_rng(0), fill)
    return GgufTensor("blk.3.ffn_up.weight", kind, (rows, WIDTH), blocks.ravel())


def stacked(*weights):
    data = np.concatenate([each.data for each in weights])
    return replace(weights[0], shape=(sum(each.shape[0] for each in weights), WIDTH), data=data)


def refusal(*weights):
    """Or None. A piece is one panel."""
    packer = packing.Packer(1)
    try:
        for piece in (piece for weight in weights for piece in packing.pieces(Matrix(weight).source, 1)):
            packer.pack(piece, np.empty(piece.size_bytes, np.uint8))
    except LocalspecError as error:
        return str(error)
    finally:
        packer.close()


def last_accepted(kind, deviations, fill=None):
    weights = (weight_of(kind, deviation, fill=fill) for deviation in deviations)
    return [weight for weight in weights if not refusal(weight)][-1]


def assert_right_in_every_matmul(new_gpu, weight):
    x = np.random.default_rng(1).standard_normal((66, WIDTH))
    expected = x @ decode_rows(weight).T
    rows, int8 = (
        Rows(new_gpu(int8_prefill=each), x, lambda p, x: p.project(x, Matrix(weight))) for each in (False, True)
    )
    assert relative_error(rows.in_passes_of([50, 16]), expected) ** 2 < 2 * SIXTEEN_BIT_LIMIT  # the weights', the rows'
    assert relative_error(int8.in_passes_of(), expected) < 0.015


@each(WEIGHT_TYPES)
def test_the_largest_weights_that_are_accepted_are_right_and_far_above_any_models(new_gpu, kind):
    deviations = 2 ** np.arange(0, 20, 0.125)
    weights = [last_accepted(kind, deviations, fill) for fill in (None, 0x00, 0x7F, 0x80, 0xFF)]
    assert abs(decode_rows(weights[0])).max() > 100
    assert_right_in_every_matmul(new_gpu, weights[0])
    # Extreme codes, weight by weight. A fill of zeros can make every weight zero, whatever the scale.
    extremes = stacked(*weights)
    ours = Rows(new_gpu(), np.eye(WIDTH)[::5], lambda p, x: p.project(x, Matrix(extremes))).in_passes_of()
    decoded = decode_rows(extremes)
    assert (abs(ours - decoded.T[::5]) <= 0.01 * abs(decoded).max(axis=1)).all()


@each([kind for kind in WIDE_TYPES if kind != Type.F16])
def test_one_row_beyond_f16_is_refused_by_name_with_the_cure(kind):
    rows = (weight_of(kind, deviation, rows=1) for deviation in 2 ** np.arange(13, 20, 0.25))
    large = next(row for row in rows if abs(decode_rows(row)).max() >= 65_520)
    message = refusal(stacked(weight_of(kind, 0.02, 70), large, weight_of(kind, 0.02, 70)))
    assert "blk.3.ffn_up.weight has weights that are too large. Use --device cpu" in message


@each([kind for kind in WIDE_TYPES if kind != Type.MXFP4])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_a_number_is_refused_as_damage(kind, value):
    damaged, size = weight_of(kind, 0.02, 70), gguf.GGML_QUANT_SIZES[kind][1]
    damaged.data[-size:] = weight_of(kind, value).data[:size]
    assert "blk.3.ffn_up.weight holds values that are not numbers" in refusal(damaged)


@each([kind for kind in WEIGHT_TYPES if kind != Type.NVFP4])
def test_the_smallest_weights_that_are_accepted_are_right(new_gpu, kind):
    weights = (weight_of(kind, deviation) for deviation in 2 ** -np.arange(10, 40, 0.5))
    smallest = [weight for weight in weights if not refusal(weight) and decode_rows(weight).any(axis=1).all()][-1]
    assert decode_rows(smallest).std() < 2e-4
    assert_right_in_every_matmul(new_gpu, smallest)


@each([Type.F32, Type.BF16, Type.MXFP4])
@pytest.mark.parametrize("deviation", [1e-6, 1e-30])
def test_weights_that_f16_would_lose_are_refused_unless_the_rest_of_the_matrix_dwarfs_them(kind, deviation):
    tiny, usual = weight_of(kind, deviation, 64), weight_of(kind, 0.02, 64)
    assert "blk.3.ffn_up.weight has weights that are too small. Use --device cpu" in refusal(usual, tiny)
    assert not refusal(stacked(tiny, usual, tiny), replace(stacked(tiny, usual, tiny), shape=(3, 64, WIDTH)))
    assert not refusal(replace(tiny, data=np.zeros_like(tiny.data)))


def test_blocks_of_zeros_do_not_hide_a_loss_whatever_their_scale():
    zeros = weight_of(Type.MXFP4, 1, fill=0)
    assert "too small" in refusal(stacked(zeros, weight_of(Type.MXFP4, 1e-9)))


@pytest.mark.parametrize("deviation", [3000, 1e12])
def test_a_head_that_is_too_large_for_its_draft_head_is_refused(deviation):
    assert not refusal(DraftHead.of(weight_of(Type.F32, 100)))
    assert "the drafters' copy of it. Use --draft lookup" in refusal(DraftHead.of(weight_of(Type.F32, deviation)))


def test_loading_refuses_and_frees_the_card(new_gpu, emulator):
    matrix, device = Matrix(as_tensor(np.full((1, 32), 65_520), "output.weight")), new_gpu()
    with pytest.raises(LocalspecError, match=r"F32 tensor output\.weight has weights that are too large"):
        Rows(device, np.ones((1, 32)), lambda p, x: p.project(x, matrix))
    device.close()
    assert emulator.counters.device_bytes == 0


@each([*FLOAT_TYPES[::2], Type.Q8_0, Type.Q4_K, Type.IQ2_XS, Type.MXFP4])
def test_embeddings_never_pass_through_f16(new_gpu, kind):
    table = stacked(weight_of(kind, 1e5), weight_of(kind, 1e-9))
    np.testing.assert_allclose(Rows(new_gpu(), table, lambda _, x: x).in_passes_of(), decode_rows(table), 1e-4)
