"""MTP, DFlash and DFlash2 on a trained hybrid, against plain PyTorch modules and against llama.cpp."""

import shutil

import numpy as np
import pytest
from support.devices import ModelledDevice
from support.drafts import TRAINED_DRAFTERS, drafted_rounds, expected_draft, export_draft_logits, options_for
from support.gguf_edit import edited
from support.passes import relative_error
from support.replies import acceptance, fix_length, generate, open_engine, reply
from support.trained import llama_cpp_acceptance

from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError
from localspec.program.step_buffers import dense_proposals

each_drafter = pytest.mark.parametrize("which", TRAINED_DRAFTERS)


def rate(engine, trained, **fields):
    timings = [reply(engine, prompt, max_tokens=100, **fields).timings for prompt in trained.prompts(3, 50)]
    return sum(each.draft_n_accepted for each in timings) / sum(each.draft_n for each in timings)


@each_drafter
@pytest.mark.parametrize("device", ["torch", "cpu"])
def test_draft_logits_match_the_modules_through_rejections(trained, monkeypatch, which, device):
    ring = export_draft_logits(monkeypatch)
    engine = open_engine(**options_for(trained, which), device=device, cache_type_k="f32", cache_type_v="f32")
    [prompt] = trained.prompts(1, 150)  # more than one pass of prefill, and than the window
    rounds, finished = drafted_rounds(engine, ring, prompt, 100)
    assert list(finished.ids) == trained.continuation(prompt, 100) and 0.5 < acceptance(finished) < 1
    for text, drafts, logits in rounds:
        expected_ids, expected = expected_draft(trained, which, text, len(drafts))
        assert relative_error(logits, expected) < 1e-4 and drafts == expected_ids


def test_a_windowed_cache_goes_round_its_pages(trained, monkeypatch):
    ring = export_draft_logits(monkeypatch)
    engine = open_engine(**options_for(trained, "dflash2"), cache_type_k="f32", cache_type_v="f32")
    for text, drafts, logits in drafted_rounds(engine, ring, trained.prompts(1, 500)[0], 30)[0]:
        assert relative_error(logits, expected_draft(trained, "dflash2", text, len(drafts))[1]) < 1e-4


@pytest.mark.parametrize("which", ["mtp", "dflash2"])
def test_acceptance_is_high_and_llama_cpps_is_the_same(trained, llama_cpp, which):
    options = options_for(trained, which)
    ours = rate(open_engine(**options), trained)
    kind, path = ("draft-mtp", None) if which == "mtp" else ("draft-dflash", options["draft"])
    prompts = trained.prompts(3, 50)
    accepted, drafted, _ = llama_cpp_acceptance(
        llama_cpp, options["model"], kind, path, options["draft_len"], prompts, 100
    )
    assert ours > 0.8 and abs(ours - accepted / drafted) < 0.05


def test_acceptance_falls_without_the_hidden_state(trained):
    assert rate(open_engine(trained.target_with_mtp, "mtp", draft_len=3), trained) > 0.8
    assert rate(open_engine(trained.target, trained.dflash2, draft_len=7), trained) > 0.8
    assert rate(open_engine(trained.mtp_zeroed_hidden, "mtp", draft_len=3), trained) < 0.65
    assert rate(open_engine(trained.mtp_swapped_halves, "mtp", draft_len=3), trained) < 0.65
    assert rate(open_engine(trained.target, trained.dflash2_zeroed_features, draft_len=7), trained) < 0.65


@each_drafter
@pytest.mark.parametrize("cache", ["f16", "q8_0", "q5_1", "q4_0"])
def test_the_ids_of_plain_decoding_at_any_length(trained, which, cache):
    options, [prompt] = (
        options_for(trained, which) | {"cache_type_k": cache, "cache_type_v": cache},
        trained.prompts(1, 40),
    )
    engine = open_engine(**options)
    alone = open_engine(**options | {"draft": "none", "draft_len": None})
    for sampling in (Sampling(temperature=0), Sampling(temperature=1.6, top_p=1, min_p=0, seed=1, repeat_penalty=1.1)):
        plain = reply(alone, prompt, sampling, 80)
        for length in (1, 2, 5, 7, 15):
            fix_length(engine, length)
            drafted = reply(engine, prompt, sampling, 80)
            assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs) and acceptance(drafted) > 0


@each_drafter
def test_rejection_sampling_draws_from_what_the_drafter_proposed(trained, which, seeded_keys):
    engine = open_engine(**options_for(trained, which))
    assert rate(engine, trained, sampling=Sampling(temperature=0.7)) > 0.5
    sampler, length = engine.runner.programs.buffers.sampler, TRAINED_DRAFTERS[which][2]
    [prompt] = trained.prompts(1, 50)
    engine.reset_cache()
    reply(engine, prompt, Sampling(temperature=3, top_k=0, top_p=1, min_p=0), length + 1)
    proposals = dense_proposals(engine.device.read(sampler.proposals)[:length])
    np.testing.assert_allclose(proposals.sum(1), 1, rtol=1e-5)
    assert (np.count_nonzero(proposals, axis=1) == 7).all() == (which == "dflash2")  # the selector's candidates


@each_drafter
def test_a_cache_hit_and_a_long_pause_leave_the_drafts_as_they_were(trained, monkeypatch, which):
    ring = export_draft_logits(monkeypatch)
    engine, (prompt, other) = open_engine(**options_for(trained, which), context=768), trained.prompts(2, 600)
    paused = reply(engine, prompt[:100], max_tokens=500, drafters=[])
    text = [*paused.prompt_ids, *paused.ids]

    def logits(cached):
        rounds, finished = drafted_rounds(engine, ring, text, 40)
        assert finished.timings.cache_n == cached
        return np.concatenate([each[2] for each in rounds]).tobytes()

    after_pause = logits(599)
    reply(engine, [5, *other])  # pushes the pages out to the host
    after_hit = logits(599)
    engine.reset_cache()
    assert after_pause == after_hit == logits(0)


@pytest.mark.parametrize("side", ["mtp_side", "mtp_side_shared"])
def test_a_side_file_is_the_embedded_head(trained, side):
    engines = (
        open_engine(trained.target, getattr(trained, side), draft_len=3),
        open_engine(**options_for(trained, "mtp")),
    )
    assert engines[0].info.drafters == ("mtp",)
    assert rate(engines[0], trained) == rate(engines[1], trained)


def test_auto_finds_the_embedded_head_and_the_files_beside_the_model(trained, tmp_path):
    assert open_engine(trained.target_with_mtp, "auto").info.drafters == ("mtp", "lookup")
    model = shutil.copy(trained.target, tmp_path / "Tiny-1B-Q8_0.gguf")
    with pytest.raises(LocalspecError, match="has no MTP head"):
        open_engine(model, "mtp")
    shutil.copy(trained.mtp_side, tmp_path / "mtp-Tiny-1B-Q4_0.gguf")
    shutil.copy(trained.dflash2, tmp_path / "dflash-Tiny-1B-Q4_0.gguf")
    assert set(open_engine(model, "auto").info.drafters) == {"mtp", "dflash-Tiny-1B-Q4_0", "lookup"}
    assert open_engine(model, "mtp").info.drafters == ("mtp",)


@pytest.mark.parametrize(
    ("target", "draft", "winner"),
    [("mtp_zeroed_hidden", "dflash2", "dflash2"), ("target_with_mtp", "dflash2_zeroed_features", "mtp")],
)
def test_the_policy_prefers_the_drafter_that_gains_more(trained, target, draft, winner):
    engine = open_engine(getattr(trained, target), f"mtp,{getattr(trained, draft)}", on=ModelledDevice())
    rounds, _ = generate(engine, trained.prompts(1, 30)[0], max_tokens=220)
    assert sum(len(each.ids) for each in rounds if each.drafter == winner) > 150


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"markov_w1.weight": np.ones((4, 32))}}, "DSpark"),
        ({"tensors": {"d2t": np.ones(4)}}, "d2t"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4)}}, "blk.0.attn_sinks.weight"),
        ({"tensors": {"fc.weight": np.full((64, 192), np.nan)}}, "damaged"),
        ({"keys": {"lilicorr.rank": 4}}, "LiLiCorr"),
        ({"keys": {"dflash.logit_scale": 2.0}}, "dflash.logit_scale"),
        ({"keys": {"dflash.rope.dimension_count": 16}}, "rope.dimension_count"),
        ({"keys": {"dflash.target_layers": [1, 2, 4]}}, r"reads layers \[1, 2, 4\]"),
        ({"keys": {"dflash.selector_top_k": None}}, "selector_top_k"),
        ({"keys": {"general.architecture": "eagle3"}}, "EAGLE-3"),
        ({"keys": {"general.architecture": "qwen35-dflash-draft"}}, "fork's form"),
    ],
)
def test_variants_are_refused_by_name(trained, tmp_path, changes, message):
    with pytest.raises(LocalspecError, match=message):
        open_engine(trained.target, edited(trained.dflash2, tmp_path / "variant.gguf", **changes))


@pytest.mark.parametrize("file", ["mtp_side", "dflash2"])
def test_a_drafter_is_not_a_model(trained, file):
    with pytest.raises(LocalspecError, match="only be the --draft"):
        open_engine(getattr(trained, file))
