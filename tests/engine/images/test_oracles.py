"""The tower, and the logits after it, against transformers and llama.cpp."""

import io
import math

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from support.passes import relative_error
from support.replies import GREEDY, open_engine
from support.vision_models import PAD, TOWER, asking, data_url, make_seeing_model, picture
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from localspec.bench.llama_server import running_server
from localspec.engine.images.preprocessing import grid_of
from localspec.engine.requests import Request

EXACT = {"cache_type_k": "f32", "cache_type_v": "f32"}
# One is scaled down and one up. The second has more patches than a pass, and the prompt more tokens.
FILES = [picture(150, 97, seed=1), picture(413, 700, seed=2, kind="JPEG")]
CHAT = asking(["Look at", FILES[0], "and at", FILES[1], "What differs?"], "Little.", "Are you sure?")
LIMITS = {"image_min_tokens": 20, "image_max_tokens": 200}


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return make_seeing_model(tmp_path_factory.mktemp("exact"))


def ours(model, device, **options):
    """The ids of the prompt and a short reply, each image's embeddings, and the logits that gave the reply."""
    with open_engine(
        model.path, device=device, mmproj=str(model.mmproj), logits_all=True, **LIMITS, **options
    ) as engine:
        images = engine.prepare(request := Request(CHAT, GREEDY, 6, ignore_eos=True)).images
        for image in images:
            list(engine.encoder.encoding(image))
        *_, finished = engine.generate(request)
        ids = [*finished.prompt_ids, *finished.ids[:-1]]
        logits = np.concatenate(engine.device.read_many(engine.runner.programs.logits.regions(0, len(ids), 6)))
    return ids, np.concatenate([image.embeddings for image in images]), logits


def theirs(model, ids):
    sizes = {"shortest_edge": 1024 * LIMITS["image_min_tokens"], "longest_edge": 1024 * LIMITS["image_max_tokens"]}
    processor = Qwen2VLImageProcessorPil(size=sizes, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    inputs = processor([PIL.Image.open(io.BytesIO(each)) for each in FILES], return_tensors="pt")
    network = transformers.AutoModelForImageTextToText.from_pretrained(model.checkpoint, dtype=torch.float32)
    ids = torch.tensor([ids])
    with torch.no_grad():
        embeddings = network.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
        return embeddings.numpy(), network(ids, mm_token_type_ids=(ids == PAD).int(), **inputs).logits[0, -6:].numpy()


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe", "qwen4exp"])
def test_the_tower_and_the_logits_match_transformers(family, exact, tmp_path):
    model = exact if family == "qwen35" else make_seeing_model(tmp_path, family)
    for device in ("torch", "cpu"):
        ids, *results = ours(model, device, **EXACT)
        for found, expected in zip(results, theirs(model, ids), strict=True):
            assert relative_error(found, expected) < 1e-4


def test_other_sections_and_heads_that_need_no_padding_match_transformers(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [20, 8, 4]}
    model = make_seeing_model(tmp_path, tower=TOWER | {"hidden_size": 128}, rope_parameters=rope)
    ids, *results = ours(model, "cpu", **EXACT)
    assert max(map(relative_error, results, theirs(model, ids))) < 1e-4


def test_a_gpu_matches_transformers_within_f16(seeing, card):
    ids, embeddings, logits = ours(seeing, card)
    assert relative_error(embeddings, theirs(seeing, ids)[0]) < 1e-5**0.5
    reference_ids, _, expected = ours(seeing, "torch")
    assert ids == reference_ids and relative_error(logits, expected) < 1e-5**0.5


def test_images_are_scaled_as_in_transformers():
    rng = np.random.default_rng(0)
    for height, width in [(48, 80), (1080, 1920), *np.exp(rng.uniform(3.7, 9, (3000, 2))).astype(int).tolist()]:
        rows, columns = grid_of(height, width, 32, 64, 4096)
        assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 64 * 1024, 4096 * 1024)


def test_no_shape_takes_more_than_the_most_tokens():
    rng = np.random.default_rng(1)
    for height, width, fewest, most in np.exp(rng.uniform(0, [14, 14, 6, 6], (3000, 4))).astype(int).tolist():
        grid = grid_of(height, width, 32, min(fewest, most), most)
        assert min(grid) >= 1 and math.prod(grid) <= most


def test_llama_cpp_agrees_on_the_same_files(exact, llama_cpp):
    """On sizes that need no scaling. Its merger has the tanh form of GELU, and its patches pass through f16."""
    files, options = [picture(320, 256, seed=3), picture(224, 352, seed=4)], "-t 1 -c 512 -np 1 -fa off --no-warmup"
    arguments = ["-m", str(exact.path), "--mmproj", str(exact.mmproj), *options.split(), "-ctk", "f32", "-ctv", "f32"]
    first, second = ({"type": "image_url", "image_url": {"url": data_url(each)}} for each in files)
    content = [first, {"type": "text", "text": "or"}, second, {"type": "text", "text": "Which is larger?"}]
    # The bias makes each token a whole character, without which the server reports nothing.
    settings = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20, "logit_bias": [["a", 1000]]}
    with running_server(llama_cpp / "llama-server", arguments) as server:
        answer = server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **settings})
    expected = {each["id"]: each["logprob"] for each in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}

    def differences(chat):
        *_, last_round, finished = engine.generate(Request(chat, GREEDY, 1, top_logprobs=20))
        assert len(finished.prompt_ids) == answer["usage"]["prompt_tokens"]
        return [abs(each.logprob - expected.get(each.id, -99)) for each in last_round.tokens[0].top[:15]]

    with open_engine(exact.path, mmproj=str(exact.mmproj), **EXACT) as engine:
        assert max(differences(asking([files[0], "or", files[1], "Which is larger?"]))) < 2e-3
        assert max(differences(asking([files[1], "or", files[0], "Which is larger?"]))) > 0.1
