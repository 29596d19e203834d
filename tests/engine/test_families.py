"""The contract, for the families with windows, sinks, an indexer, residual streams or an n-gram table."""

import os

import numpy as np
import pytest
from scipy.special import log_softmax
from support.cards import GuardedGpu
from support.crowds import serve
from support.disk_cache import once, outcome
from support.gguf_edit import edited, with_noisy_output
from support.passes import ModelRunner
from support.replies import ScriptedDrafter, fix_length, open_engine, reply
from support.tiny_models import GEMMA_EXPERTS, make_assistant, make_gguf

from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.placement import SplitOptions
from localspec.engine.requests import Request, Sampling
from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufTensor, open_gguf
from localspec.models.families import read_model
from localspec.program.cache_layout import CacheLayout

_NARROW = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 32768}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 2}
_FEW = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "indexer_n_heads": 4}
CONFIGS = {
    "qwen4exp": _DELTA | _FEW | {"head_dim": 64, "mtp": True, "heads_per_ngram": 1, "ple_layer_ids": [1]},
    "gemma4": GEMMA_EXPERTS | {"head_dim": 32, "num_key_value_heads": 2, "num_attention_heads": 2},
    "gpt-oss": {"head_dim": 32},
    "granitemoe": {"num_attention_heads": 2, "tie_word_embeddings": False},
    "mistral3": {"head_dim": 32},
}
# With so few likely tokens even a random drafter is sometimes right.
SEEDED = Sampling(temperature=1.5, seed=3, logit_bias=dict.fromkeys(range(3, 6), 12.0))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of each family: the target, and its own drafter."""
    found = {}
    for family, config in CONFIGS.items():
        path = make_gguf(tmp_path_factory.mktemp(family), family, "F16", **_NARROW | config)
        if family == "gemma4":
            found[family] = path, make_assistant(path, "F16")[1]
        else:
            found[family] = (
                path,
                "mtp" if family == "qwen4exp" else with_noisy_output(path, path.with_name("draft.gguf")),
            )
    return found


@pytest.fixture(params=CONFIGS)
def model(request, models):
    return models[request.param]


def answer(finished):
    return finished.ids, finished.logprobs


def test_no_drafter_and_no_company_changes_the_answer(model, words):
    """The prompts go round the windows' rings, and one reply crosses the end of one."""
    (path, drafter), prompts = model, [words(length) for length in (700, 1, 250, 90)]
    with open_engine(path, context=2048) as engine:
        plain = [answer(reply(engine, prompt, SEEDED, 30)) for prompt in prompts]
    with open_engine(path, f"{drafter},lookup", context=2048, parallel=3, draft_len=15) as engine:
        own = engine.info.drafters[0]
        requests = [Request(prompt, SEEDED, 30, ignore_eos=True, drafters=[own]) for prompt in prompts]
        served = serve(engine, requests, [0, 1, 2, 5])
        assert [answer(served.finished(number)) for number in range(4)] == plain
        assert any(0 < each.accepted < each.drafted for step in served.steps for each in step)
        assert max(map(len, served.steps)) > 1


def test_drafts_that_are_all_accepted_or_all_rejected_change_nothing(model, words):
    with open_engine(model[0]) as engine:
        plain = reply(engine, prompt := words(240), SEEDED, 60)
        fix_length(engine, 15)
        whole = [*prompt, *plain.ids, *[0] * 15]
        ScriptedDrafter(engine, lambda position: whole[position] if position < 272 else 9)
        drafted = reply(engine, prompt, SEEDED, 60)
        assert answer(drafted) == answer(plain) and 15 < drafted.timings.draft_n_accepted < 35


def test_a_cached_prefix_gives_the_answer_of_a_cold_start(model, words):
    (path, drafter), first = model, [*words(600), 2, *words(300)]
    edit, options = [*first[:601], *words(40)], {"context": 2048, "draft_len": 3}
    with open_engine(path, drafter, **options) as engine:
        follow_up = [*first, *reply(engine, first, SEEDED, 20).ids, *words(9)]
        reply(engine, words(500), SEEDED, 4)
        warm = [outcome(engine, prompt, sampling=SEEDED) for prompt in (edit, follow_up)]
        assert [cached for cached, _ in warm] == [601, 920]
        for prompt, (_, result) in zip((edit, follow_up), warm, strict=True):
            engine.reset_cache()
            assert outcome(engine, prompt, sampling=SEEDED) == (0, result)


def test_a_prefix_on_disk_gives_it_too(model, words, cache_folder):
    (path, drafter), prompt = model, words(1100)
    (_, cold), (cached, warm) = (once(path, prompt, drafter, draft_len=3) for _ in range(2))
    assert cached >= 1024 and warm == cold


@pytest.mark.parametrize("split", [None, "tensor", "layer"])
def test_cards_agree_with_the_cpu_and_keep_the_contract(model, words, emulator, split):
    (path, drafter), prompts = model, [words(45), words(30)]
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    device = Cluster([GuardedGpu(0), GuardedGpu(1)], SplitOptions(split), transport="fast") if split else GuardedGpu()
    with open_engine(path, drafter, on=device, context=512, parallel=2, draft_len=3) as engine:
        served = serve(engine, [Request(prompt, SEEDED, 8, ignore_eos=True) for prompt in prompts])
        engine.reset_cache()
        plain = reply(engine, prompts[0], SEEDED, 8, drafters=[])
    assert answer(served.finished(0)) == answer(plain) and served.finished(0).timings.draft_n
    logits = ModelRunner(path, "cpu").logits([*prompts[0], *plain.ids[:-1]])[-8:]
    expected = log_softmax(logits, axis=-1)[range(8), plain.ids]
    assert np.median(abs(plain.logprobs - expected)) < 0.02


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss"])
def test_a_window_takes_the_same_memory_at_any_context(models, family):
    layouts = [CacheLayout(context, prefill_rows=4096) for context in (8192, 32768)]
    for layout in layouts:
        read_model(open_gguf(models[family][0]), layout)
    short, long = ([state.size_bytes for state in layout.states] for layout in layouts)
    assert short == long and len(layouts[0].paged) == 2
    assert layouts[0].checkpoint_bytes == sum(short) * 2 // 17  # the window's pages, and not the chunk's


def test_the_end_of_a_harmony_message_gets_a_checkpoint_and_ends_no_reply(models, words, tmp_path):
    tokens = list(open_gguf(source := models["gpt-oss"][0]).metadata.strings("tokenizer.ggml.tokens"))
    tokens[-3:] = "<|return|>", "<|call|>", "<|end|>"
    merges = open_gguf(source).metadata.strings("tokenizer.ggml.merges")[:-3]
    path = edited(source, tmp_path / "model.gguf", {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": merges})
    with open_engine(path) as engine:
        system, ends = [*words(100), len(tokens) - 1], Sampling(logit_bias={len(tokens) - 1: 1e3})
        assert len(reply(engine, system + words(50), ends, 3, ignore_eos=False).ids) == 3
        assert reply(engine, system + words(50)).timings.cache_n == len(system)


def test_tokens_that_the_file_suppresses_are_never_sampled(models, words, tmp_path):
    path = edited(models["gemma4"][0], tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": [3, 4]})
    with open_engine(path) as engine:
        assert set(reply(engine, words(9), SEEDED, 20, ignore_eos=False).ids) & {3, 4, 5} == {5}


def test_wide_windows_shorten_the_chunks_of_prefill():
    layout = CacheLayout(65536, prefill_rows=4096)
    assert (layout.add_layer(16, 256, 1024).pages, layout.prefill_rows) == (6, 512)


def test_the_n_gram_table_is_not_loaded_and_a_change_to_it_is_an_error(models, words, tmp_path):
    path = edited(models["qwen4exp"][0], tmp_path / "model.gguf")
    with open_engine(path) as engine:
        table = open_gguf(path).tensors["per_layer_token_embd.weight"]
        assert not any(
            each.name == table.name
            for program in engine.runner.programs.all
            for op in program.ops
            for each in op.operands(GgufTensor)
        )
        before = answer(reply(engine, prompt := words(20), SEEDED, 4))
        moved = path.rename(tmp_path / "moved.gguf")
        assert answer(reply(engine, prompt, SEEDED, 4)) == before
        os.truncate(moved, 1000)
        with pytest.raises(LocalspecError, match="changed while it was being read"):
            reply(engine, prompt, SEEDED, 4)


@pytest.mark.parametrize(
    ("target", "drafter", "cause"),
    [
        (("gpt-oss", 0), ("gemma4", 1), "is the assistant of a gemma4"),
        (("qwen4exp", 0), ("qwen4exp", 0), "cannot draft"),
        (("gemma4", 1), ("gemma4", 0), "can only be the --draft"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused(models, target, drafter, cause):
    with pytest.raises(LocalspecError, match=cause):
        open_engine(*(models[family][index] for family, index in (target, drafter)))
