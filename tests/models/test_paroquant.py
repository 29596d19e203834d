"""ParoQuant checkpoints, from conversion to replies."""

import functools
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file
from support.cards import GuardedGpu
from support.paroquant import make_paro_checkpoint
from support.passes import EIGHT_BIT_LIMIT, SIXTEEN_BIT_LIMIT, ModelRunner, Rows, mean_kl, relative_error, same_bits
from support.replies import fix_length, open_engine, reply
from support.tiny_models import VOCABULARY_SIZE, load_checkpoint

from localspec.backends.gpu.checks.cases.ops import rotation
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.placement import SplitOptions
from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError
from localspec.gguf import rotations
from localspec.gguf.convert.writer import convert_checkpoint
from localspec.gguf.dequantize import decode_rows
from localspec.gguf.random_blocks import random_weight
from localspec.gguf.reader import open_gguf
from localspec.program.operands import Matrix, RMSNorm
from localspec.program.recorder import PassKind

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY_SIZE, 60).tolist()
SEEDED = Sampling(temperature=1, seed=4, logit_bias=dict.fromkeys(range(3, 7), 8.0))
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
_HYBRID = _SMALL | {"linear_num_value_heads": 4}
MODELS = {
    "llama": _SMALL | {"attention_bias": True, "rounds": 3},
    "qwen35": _HYBRID,
    "qwen35moe": _HYBRID | {"num_experts": 4, "shared_expert_intermediate_size": 256},
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return functools.cache(
        lambda family: make_paro_checkpoint(tmp_path_factory.mktemp(family), family, **MODELS[family])
    )


@pytest.fixture(scope="module")
def converted(checkpoints):
    @functools.cache
    def convert(family, weight_type="Q8_0"):
        paro, _ = checkpoints(family)
        convert_checkpoint(paro, output := paro.with_name(f"{weight_type}.gguf"), weight_type)
        return output

    return convert


@pytest.mark.parametrize("family", MODELS)
def test_logits_match_transformers_on_the_dense_matrices(checkpoints, converted, family):
    with torch.inference_mode():
        expected = load_checkpoint(checkpoints(family)[1])(torch.tensor([TOKENS])).logits[0].numpy()
    exact = ModelRunner(converted(family, "F32"), "torch", cache=("f32", "f32")).logits(TOKENS, [50, 1, 9])
    assert relative_error(exact, expected) < 1e-4
    assert mean_kl(ModelRunner(converted(family), "torch").logits(TOKENS), expected) < 0.004


def test_the_usual_type_differs_from_the_exact_one_only_by_rounding_each_groups_minimum(converted):
    usual, exact = (open_gguf(converted("qwen35", each)).tensors for each in ("Q8_0", "F16"))
    names = [name for name in usual if name.replace(".weight", ".paro_pairs") in usual.keys() - {name}]
    assert len(names) == 13 and usual["blk.0.ssm_alpha.weight"].type == Type.Q8_0
    for name in names:
        assert (usual[name].type, exact[name].type) == (Type.Q4_1, Type.Q5_0)
        minimums = usual[name].read().view(np.float16).reshape(-1, 10)[:, 1:2].astype(np.float32)
        errors = abs(decode_rows(usual[name]) - decode_rows(exact[name])).reshape(-1, 32)
        assert (errors <= 2.0**-11 * abs(minimums)).all()


@pytest.mark.parametrize("kind", PassKind)
def test_rotated_matmuls_match_the_reference_at_any_row_count(new_device, kind):
    rng, width = np.random.default_rng(0), 384
    first, plain, last = (
        Matrix(random_weight(Type.Q4_1, outputs, width, rng), rotation=rotation(rng, width) if outputs > 9 else None)
        for outputs in (70, 9, 33)
    )
    x, norm = rng.standard_normal((70, width)), RMSNorm(rng.uniform(0.5, 2, width).astype(np.float32), 1e-6)
    ours, reference = (
        Rows(device, x, lambda p, x: p.project(x, [first, plain, last], norm=norm))
        for device in (new_device(), "torch")
    )
    whole = ours.in_passes_of(70, kind)
    assert relative_error(whole, reference.in_passes_of()) ** 2 < (
        SIXTEEN_BIT_LIMIT if new_device.gpu else EIGHT_BIT_LIMIT
    )
    assert same_bits(whole, ours.in_passes_of([1, 3, 17, 16], kind))


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_fast_back_end_is_close_to_the_reference(converted, new_gpu, family, device):
    tokens, device = TOKENS[:30], new_gpu() if device == "gpu" else device
    ours, expected = (ModelRunner(converted(family), each).logits(tokens, [20, 10]) for each in (device, "torch"))
    assert mean_kl(ours, expected) < 0.004


def test_neither_drafts_nor_offloaded_experts_nor_a_second_card_change_the_answer(converted, emulator, new_gpu):
    model, prompt = converted("qwen35moe"), [3, 4, 5, 6] * 5
    engine = open_engine(model, "lookup", on=new_gpu())
    plain = reply(engine, prompt, SEEDED, 8, drafters=[])
    fix_length(engine, 3)
    drafted = reply(engine, prompt, SEEDED, 8)
    offloaded = reply(open_engine(model, on=new_gpu(), expert_vram=0), prompt, SEEDED, 8)
    assert plain.logprobs == drafted.logprobs == offloaded.logprobs and drafted.timings.draft_n
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    with closing(Cluster(map(GuardedGpu, range(2)), SplitOptions("tensor"), transport="fast")) as pair:
        split = reply(open_engine(model, on=pair), prompt, SEEDED, 8)
    assert split.ids == plain.ids
    np.testing.assert_allclose(split.logprobs, plain.logprobs, atol=0.02, rtol=0)


_STEM = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("settings", "suffix", "change", "message"),
    [
        ({"bits": 3}, None, None, "ParoQuant of 3 bits"),
        ({"group_size": 64}, None, None, "groups of 64"),
        ({"krot": 9}, None, None, "9 rotations"),
        ({"krot": 2}, None, None, r"pairs has the shape \[3, 128\]"),
        ({"quant_method": "awq"}, None, None, "not by ParoQuant"),
        ({}, "theta", None, f"lacks the tensor {_STEM}.theta"),
        ({}, "pairs", lambda pairs: pairs // 2, "each column once"),
        ({}, "pairs", lambda pairs: pairs + 128, "each column once"),
        ({}, "qweight", lambda words: words.view(np.float32), "the type 'F32'"),
        ({}, "scales", lambda scales: scales * np.nan, "NaN"),
        ({}, "theta", lambda theta: theta * np.nan, "NaN"),
    ],
)
def test_a_checkpoint_of_another_kind_or_a_damaged_one_is_refused(
    checkpoints, tmp_path, settings, suffix, change, message
):
    folder = shutil.copytree(checkpoints("llama")[0], tmp_path / "copy")
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if suffix:
        tensor = tensors.pop(name := f"{_STEM}.{suffix}")
        save_file(tensors | ({name: change(tensor)} if change else {}), tmp_path / "changed")
        (tmp_path / "changed").replace(folder / "model.safetensors")
    with pytest.raises(LocalspecError, match=message):
        convert_checkpoint(folder, tmp_path / "out.gguf", "Q8_0")
    assert not (tmp_path / "out.gguf").exists()


def test_heads_that_move_within_a_rotations_group_are_refused(tmp_path):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    paro, _ = make_paro_checkpoint(tmp_path, "qwen35", **_HYBRID | sizes)
    with pytest.raises(LocalspecError, match="rotations that span DeltaNet heads of size 32"):
        convert_checkpoint(paro, tmp_path / "out.gguf", "Q8_0")


def test_a_file_with_a_damaged_rotation_or_a_later_version_is_refused(converted, tmp_path, monkeypatch):
    whole, pairs = converted("llama").read_bytes(), open_gguf(converted("llama")).tensors["blk.1.ffn_up.paro_pairs"]
    start = whole.index(pairs.read().tobytes())
    (damaged := tmp_path / "damaged.gguf").write_bytes(whole[:start] + np.float32(200).tobytes() + whole[start + 4 :])
    with pytest.raises(LocalspecError, match=r"blk.1.ffn_up.paro_pairs does not hold each column once"):
        ModelRunner(damaged, "cpu")
    monkeypatch.setattr(rotations, "VERSION", 0)
    with pytest.raises(LocalspecError, match="rotations of version 1, and this localspec reads 0"):
        ModelRunner(converted("llama"), "cpu")
