"""The 8-bit matmul of a long prefill: the kernels against its definition, and its definition against the reference."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from scipy.linalg import hadamard
from support.languages import TEXTS
from support.passes import ModelRunner, Rows, mean_kl, relative_error
from support.real_models import SAMPLE_TEXT
from support.replies import open_engine, reply

from localspec.backends.gpu.lowering import calls_for
from localspec.backends.gpu.variants import Variants
from localspec.backends.reference.frame import Frame
from localspec.files.decoding import decode_rows
from localspec.files.gguf_file import open_gguf
from localspec.files.random_blocks import WEIGHT_TYPES, random_weight
from localspec.program import ops
from localspec.program.operands import Matrix, Tensor
from localspec.text.tokenizer import Tokenizer


def in_bytes(rows):
    """The mixed rows, as they are once rounded."""
    rows = torch.nn.functional.pad(torch.as_tensor(rows).float(), (0, -rows.shape[1] % 64))
    transform = hadamard(8).reshape(-1, 1) * hadamard(64) / 8
    rows = (rows.reshape(-1, 64) @ torch.tensor(transform).float()).reshape(rows.shape)
    step = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (rows / step).round() * step


def product(new_gpu, x, weights, safe=False):
    device = new_gpu(safe=safe, narrow_rows=32, f16_rows=64)
    return Rows(device, x, lambda p, x: p.project(x, [Matrix(each) for each in weights])).in_passes_of()


@pytest.mark.parametrize("safe", [False, pytest.param(True, marks=pytest.mark.full)], ids=["fast", "safe"])
@pytest.mark.parametrize(
    ("kinds", "width"), [*((WEIGHT_TYPES[first::6], 768) for first in range(6)), ((Type.Q4_0, Type.F16), 96)]
)
def test_the_kernels_round_as_defined(new_gpu, kinds, width, safe):
    """Passing through f16 moves one weight in 50 to the next byte. Any other rounding would differ by over 0.01."""
    rng = np.random.default_rng(0)
    weights, x = [random_weight(kind, 70, width, rng) for kind in kinds], rng.standard_normal((67, width))
    for ours, weight in zip(np.split(product(new_gpu, x, weights, safe), len(kinds), axis=1), weights, strict=True):
        assert relative_error(ours, (in_bytes(x) @ in_bytes(decode_rows(weight)).T).numpy()) < 0.005
        assert 0.006 < relative_error(ours, x @ decode_rows(weight).T) < 0.015


def test_rows_of_any_size_keep_their_precision_and_a_bad_one_spoils_only_itself(new_gpu):
    rng = np.random.default_rng(1)
    weight, x = random_weight(Type.Q4_K, 9, 256, rng), rng.standard_normal((66, 256))
    sizes = np.geomspace(1e-20, 1e15, len(x))[:, None]
    x[3], x[4, 200], x[5, 7] = 0, np.nan, np.inf
    ours = product(new_gpu, x * sizes, [weight]) / sizes
    assert not ours[3].any() and not np.isfinite(ours[4:6]).any()
    sound = np.isfinite(x).all(axis=1)
    assert relative_error(ours[sound], x[sound] @ decode_rows(weight).T) < 0.015


@pytest.mark.parametrize(
    ("kind", "rows", "precise", "variants", "kernel"),
    [
        (Type.Q5_K, 257, False, Variants(), "multiply_bytes"),
        (Type.Q5_K, 256, False, Variants(), "multiply_wide"),
        (Type.Q5_K, 257, True, Variants(), "multiply_wide"),
        (Type.Q6_K, 257, False, Variants(), "multiply_wide"),
        (Type.Q4_K, 1024, False, Variants(f16_rows=None), "multiply_wide"),
    ],
)
def test_only_long_passes_over_coarse_weights_take_bytes(kind, rows, precise, variants, kernel):
    matrix = Matrix(random_weight(kind, 8, 256, np.random.default_rng(0)))
    *_, last = calls_for(ops.Project(Tensor(256), None, (matrix,), None, False, precise, Tensor(8)), rows, variants)
    assert last.kernel == kernel


def test_a_hybrid_after_a_long_prompt_is_close_to_the_reference_and_drafts_change_nothing(new_gpu, small_model):
    path, tokens = small_model("qwen35", "Q4_0"), np.random.default_rng(0).integers(3, 9, 270).tolist()
    ours = ModelRunner(path, new_gpu()).logits(tokens, [260, 10])
    in_f16 = ModelRunner(path, new_gpu(f16_rows=None)).logits(tokens, [260, 10])
    expected = ModelRunner(path, "torch").logits(tokens)
    assert 10 * mean_kl(in_f16, expected) < mean_kl(ours, expected) < 0.004
    plain, drafted = (reply(open_engine(path, draft, on=new_gpu()), tokens, max_tokens=6) for draft in ("none", "mtp"))
    assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs)


def test_a_real_models_first_token_after_a_prefill_in_bytes_is_close_to_the_reference(smollm_gguf, monkeypatch):
    """A prefill makes no logits. It reaches a reply through the cache, on which the first token leans most."""
    path = smollm_gguf("Q4_0")
    text = SAMPLE_TEXT + " ".join(TEXTS.values())
    ids = Tokenizer(open_gguf(path).metadata).encode(text, add_special=True, parse_special=True)[:512]
    runner, multiply = ModelRunner(path, "torch"), Frame.multiply
    expected = runner.logits(ids).copy()

    def rounded(frame, matrix, x, expert=0):
        if frame.span.rows == 1 or matrix.outputs == expected.shape[1]:
            return multiply(frame, matrix, x, expert)
        return in_bytes(x) @ in_bytes(frame.decoded[matrix.source, expert]).T

    monkeypatch.setattr(Frame, "multiply", rounded)
    within = mean_kl(runner.logits(ids), expected)
    ends = list(range(len(ids) - 1, 0, -8))  # backwards, so that each finds the cache before it as the prefill left it
    after = mean_kl(np.stack([runner.logits_at(position) for position in ends]), expected[ends])
    print(f"Mean KL within the prefill: {within:.4f}; of the first token after it: {after:.4f}")
    assert 1e-4 < after < 0.004
