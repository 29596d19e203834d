"""Whole models on the GPU kernels' source, through the launcher that a card would get."""

import gc

import numpy as np
import pytest
from support.drafts import TRAINED_DRAFTERS, drafted_rounds, expected_draft, export_draft_logits, options_for
from support.gguf_edit import with_noisy_output
from support.passes import SIXTEEN_BIT_LIMIT, ModelRunner, mean_kl, relative_error, same_bits
from support.real_models import sample_ids
from support.replies import (
    GREEDY,
    acceptance,
    check_early_stops,
    check_extensions,
    fix_length,
    generate,
    open_engine,
    reply,
)

from localspec.backends.gpu.calls import interface
from localspec.engine.events import Round
from localspec.engine.requests import Chat, Request, Sampling
from localspec.errors import LocalspecError

TOKENS = np.random.default_rng(0).integers(3, 9, 136).tolist()
SEEDED = Sampling(temperature=1, seed=4, presence_penalty=0.2, logit_bias=dict.fromkeys(range(3, 9), 6.0))
each_family = pytest.mark.parametrize("family", ["llama", "qwen35", "qwen35moe"])


@each_family
def test_logits_match_the_reference_with_the_same_bits_at_1_to_16_rows(new_gpu, small_model, family):
    runner, expected = (
        ModelRunner(small_model(family), new_gpu()),
        ModelRunner(small_model(family), "torch").logits(TOKENS),
    )
    assert mean_kl(runner.logits(TOKENS, [100, 30, 6]), expected) < 0.004
    in_blocks = runner.logits(TOKENS, list(range(16, 0, -1)))
    assert mean_kl(in_blocks, expected) < 0.004
    assert same_bits(runner.logits(TOKENS[:40], 1), in_blocks[:40])


def test_the_safe_kernels_match_the_reference_with_the_same_bits_at_any_row_count(new_gpu, small_model):
    path, tokens = small_model("qwen35moe"), TOKENS[:24]
    runner, expected = ModelRunner(path, new_gpu(safe=True), context=32), ModelRunner(path, "torch").logits(tokens)
    assert mean_kl(runner.logits(tokens, [20, 4]), expected) < 0.004
    assert same_bits(runner.logits(tokens[:6], 1), runner.logits(tokens[:6]))


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        *((family, ("f16", "f16")) for family in ("llama", "qwen35", "qwen35moe")),
        ("qwen35", ("q8_0", "q5_1")),
        *(pytest.param(family, ("q8_0", "q5_1"), marks=pytest.mark.full) for family in ("llama", "qwen35moe")),
    ],
    ids=str,
)
def test_every_drafter_gives_the_ids_of_plain_decoding(new_gpu, small_model, tmp_path, family, cache):
    model, types = small_model(family), {"cache_type_k": cache[0], "cache_type_v": cache[1]}
    drafts = f"{with_noisy_output(model, tmp_path / 'noisy.gguf')},lookup" + ",mtp" * (family != "llama")
    engine, prompt = open_engine(model, drafts, on=new_gpu(), **types), [*TOKENS[:20], 2, *TOKENS[:70]]
    plain = reply(open_engine(model, on=new_gpu(), **types), prompt, SEEDED, 20)
    for name, length in zip(engine.info.drafters, (15, 6, 2), strict=False):
        fix_length(engine, length)
        # Lookup keeps the reply before it, so that its being accepted is not left to luck.
        drafted = reply(engine, prompt, SEEDED, 20, drafters=[name], cache_prompt=name == "lookup")
        assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs) and acceptance(drafted) > 0
        if name != "lookup":
            check_early_stops(engine, prompt, SEEDED, plain, name)


@pytest.mark.parametrize("which", TRAINED_DRAFTERS)
@pytest.mark.parametrize("safe", [False, pytest.param(True, marks=pytest.mark.full)], ids=["fast", "safe"])
def test_the_trained_drafters_match_their_modules(new_gpu, trained, monkeypatch, which, safe):
    ring, [prompt] = export_draft_logits(monkeypatch), trained.prompts(1, 80)
    rounds, finished = drafted_rounds(
        open_engine(**options_for(trained, which), on=new_gpu(safe=safe)), ring, prompt, 60
    )
    assert list(finished.ids) == trained.continuation(prompt, 60) and 0 < acceptance(finished) < 1
    for text, drafts, logits in rounds:
        expected_ids, expected = expected_draft(trained, which, text, len(drafts))
        assert relative_error(logits, expected) ** 2 < SIXTEEN_BIT_LIMIT and drafts == expected_ids


@pytest.mark.parametrize("which", ["mtp", "dflash2"])
def test_a_round_waits_once_allocates_nothing_and_brings_back_no_logits(emulator, new_gpu, trained, which):
    engine, [prompt] = open_engine(**options_for(trained, which), on=new_gpu()), trained.prompts(1, 30)
    events = engine.generate(Request(prompt, Sampling(temperature=0.7), 40, ignore_eos=True))
    counts = [emulator.counters for event in events if isinstance(event, Round)]
    first, last, rounds = counts[0], counts[-1], len(counts) - 1
    assert rounds > 3 and last.waits - first.waits == rounds and last.graph_launches - first.graph_launches > rounds
    assert (last.allocations, last.handles) == (first.allocations, first.handles)
    assert last.downloaded - first.downloaded == rounds * engine.runner.programs.buffers.result.size_bytes


@pytest.mark.parametrize("which", ["mtp", "dflash2"])
def test_long_and_extended_drafts_give_the_ids_of_plain_decoding(new_gpu, trained, which):
    engine, [prompt] = open_engine(**options_for(trained, which), on=new_gpu()), trained.prompts(1, 120)
    plain = reply(engine, prompt, max_tokens=32, drafters=[])
    fix_length(engine, 15)
    rounds, long = generate(engine, prompt, max_tokens=20, cache_prompt=False)
    assert (rounds[0].drafted, long.logprobs) == (15, plain.logprobs[:20])
    engine.reset_cache()
    check_extensions(engine, prompt, GREEDY, plain, engine.info.drafters[0])


def test_pages_and_checkpoints_come_back_from_the_host(new_gpu, trained):
    engine, (prompt, other) = (
        open_engine(**options_for(trained, "dflash2"), on=new_gpu(), context=256),
        trained.prompts(2, 90),
    )
    expected = generate(engine, prompt, max_tokens=20)
    reply(engine, [5, *other[:20]], max_tokens=2)
    rounds, finished = generate(engine, prompt, max_tokens=20)
    assert finished.timings.cache_n == 89 and finished.logprobs == expected[1].logprobs
    assert [each.ids for each in rounds] == [each.ids for each in expected[0]]


def test_weights_stream_through_a_bounded_buffer_with_progress(emulator, new_gpu, small_model, monkeypatch):
    expected, reports = ModelRunner(small_model("qwen35moe"), new_gpu()).logits(TOKENS[:3]), []
    for module in ("runtime.staging", "device"):
        monkeypatch.setattr(f"localspec.backends.gpu.{module}.HALF_BYTES", 20_480)
    gc.collect()  # which frees the pinned memory of earlier tests' cards
    pinned, device = emulator.counters.pinned_bytes, new_gpu()
    load = device.load
    device.load = lambda programs, _: load(programs, lambda *done: reports.append(done))
    assert same_bits(ModelRunner(small_model("qwen35moe"), device).logits(TOKENS[:3]), expected)
    assert emulator.counters.pinned_bytes - pinned == 2 * 20_480 + interface().sizeof("pass_queue")
    assert reports == sorted(reports) and len(reports) > 50 and reports[-1][0] == reports[-1][1]


def test_auto_takes_the_card_and_closing_frees_it(emulator, small_model):
    with open_engine(small_model("llama")) as engine:
        assert engine.info.device.startswith("hip:0") and len(reply(engine, [5], max_tokens=3).ids) == 3
    assert (emulator.counters.device_bytes, emulator.counters.handles) == (0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_type_k": "f32"}, "no f32 cache"),
        ({"device": "hip:x"}, "Name cards as in"),
        ({"device": "hip:3"}, "no hip:3"),
        ({"device": "cpu", "kernels": "safe"}, "for a GPU"),
    ],
)
def test_what_a_card_cannot_do_is_refused(emulator, small_model, options, message):
    with pytest.raises(LocalspecError, match=message):
        open_engine(small_model("llama"), **options)


def test_a_failed_launch_names_its_kernel(emulator, new_gpu, small_model):
    emulator.fail_launches_of("merge_splits")
    with pytest.raises(LocalspecError, match="launch the kernel merge_splits"):
        open_engine(small_model("llama"), on=new_gpu())


@pytest.mark.full
@pytest.mark.parametrize("weight_type", ["Q8_0", "Q4_0"])
def test_smollm_is_close_to_the_reference(new_gpu, smollm_gguf, weight_type):
    ids = sample_ids(path := smollm_gguf(weight_type))[:96]
    assert (
        mean_kl(ModelRunner(path, new_gpu(), 128).logits(ids, [80, 16]), ModelRunner(path, "torch").logits(ids)) < 1e-4
    )


@pytest.mark.full
def test_smollm_generates_the_references_text(new_gpu, smollm_gguf):
    chat = Chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    )
    engines = (
        open_engine(smollm_gguf("Q8_0"), "lookup", draft_len=4, **on) for on in ({"on": new_gpu()}, {"device": "torch"})
    )
    ours, expected = (reply(engine, chat, GREEDY, 8, ignore_eos=False) for engine in engines)
    assert ours.ids == expected.ids and "Paris" in ours.text
