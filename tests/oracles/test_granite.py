"""Granite 3.1 1B-A400M, a real mixture of experts, against transformers and llama.cpp."""

import numpy as np
import pytest
import torch
from support.passes import ModelRunner, mean_kl, relative_error
from support.real_models import GRANITE_REPO, downloaded, sample_ids
from support.replies import GREEDY, open_engine, reply
from support.tiny_models import load_checkpoint

from localspec.bench.llama_server import running_server
from localspec.engine.requests import Chat
from localspec.gguf.convert.writer import convert_checkpoint

QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """By weight type. BF16 is the checkpoint's own."""
    folder = tmp_path_factory.mktemp("granite")
    paths = {kind: folder / f"{kind}.gguf" for kind in ("BF16", "Q8_0")}
    for kind, path in paths.items():
        convert_checkpoint(downloaded(GRANITE_REPO), path, kind)
    yield paths
    for path in paths.values():
        path.unlink()


def test_logits_match_transformers(granite):
    ids = sample_ids(granite["BF16"])[:48]
    with torch.no_grad():
        expected = load_checkpoint(downloaded(GRANITE_REPO))(torch.tensor([ids])).logits[0].numpy()
    assert relative_error(ModelRunner(granite["BF16"], "cpu", cache=("f32", "f32")).logits(ids), expected) < 1e-4


def test_it_gives_llama_cpps_text(llama_cpp, granite):
    """Each side renders the template, and tokenizes, by itself."""
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": each}] for each in QUESTIONS]
    with running_server(llama_cpp / "llama-server", ["-m", str(granite["BF16"]), "-c", "512", "-t", "1"]) as server:
        settings = {"temperature": 0, "max_tokens": 24}
        answers = [server.ask("/v1/chat/completions", {"messages": chat, **settings}) for chat in chats]
    with open_engine(granite["BF16"], "lookup") as engine:
        ours = [reply(engine, Chat(chat), GREEDY, 24, ignore_eos=False).text for chat in chats]
    assert ours == [each["choices"][0]["message"]["content"] for each in answers]


@pytest.fixture(scope="module")
def reference(granite):
    ids = sample_ids(granite["Q8_0"])[:160]
    return ids, ModelRunner(granite["Q8_0"], "torch").logits(ids)


def test_the_cpus_kernels_are_close_to_the_reference(granite, reference):
    ids, expected = reference
    assert mean_kl(ModelRunner(granite["Q8_0"], "cpu").logits(ids, [100, 1, 9]), expected) < 0.004


@pytest.mark.full
def test_the_gpus_kernels_are_too_and_give_the_same_bits_with_a_third_of_the_experts(granite, reference, new_gpu):
    ids, expected = reference[0][:20], reference[1][:20]
    whole, cached = (
        ModelRunner(granite["Q8_0"], new_gpu(resident_experts=share), 64).logits(ids, [17, 1, 2])
        for share in (None, 1 / 3)
    )
    assert mean_kl(whole, expected) < 1e-4 and np.array_equal(whole, cached)
