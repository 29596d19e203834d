"""The trained modules against llama.cpp on the same files. No part of localspec runs here."""

import random

import numpy as np
import pytest
from scipy.special import log_softmax
from support.trained import llama_cpp_acceptance
from support.trained.llama_server import greedy_completions

REPLY_LENGTH = 100


@pytest.fixture(scope="module")
def prompts(trained):
    """Shorter and longer than the drafters' sliding window."""
    return [prompt[:length] for prompt, length in zip(trained.prompts(3, 80), (24, 50, 80), strict=True)]


@pytest.fixture(scope="module")
def replies(trained, prompts):
    return [trained.continuation(prompt, REPLY_LENGTH) for prompt in prompts]


@pytest.fixture
def acceptance_rates(llama_cpp, trained, prompts, replies):
    """A function giving llama.cpp's rate and the modules' rate, after checking llama.cpp's replies."""

    def measure(which, target, draft):
        spec_type, length = ("draft-mtp", 3) if which.startswith("mtp") else ("draft-dflash", 7)
        target_path, draft_path = getattr(trained, target), draft and getattr(trained, draft)
        accepted, drafted, ids = llama_cpp_acceptance(
            llama_cpp, target_path, spec_type, draft_path, length, prompts, REPLY_LENGTH
        )
        assert ids == replies
        predicted_accepted, predicted_drafted = trained.acceptance(which, length, prompts, replies)
        return accepted / drafted, predicted_accepted / predicted_drafted

    return measure


@pytest.mark.parametrize("length", [30, 55, 80])
def test_the_target_stays_on_task_by_a_wide_margin(trained, length):
    for prompt in trained.prompts(8, length):
        reply = trained.continuation(prompt, REPLY_LENGTH)
        logits = trained.target_logits(prompt + reply)[length - 1 : -1]
        assert logits.argmax(-1).tolist() == reply
        runner_up, best = np.sort(logits)[:, -2:].T
        assert (best - runner_up).min() > 1


def test_suffix_lookup_does_not_solve_the_task(prompts, replies):
    right = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        text = bytes(prompt + reply)
        for known in range(len(prompt), len(text)):
            matches = ((text.rfind(text[known - size : known], 0, known - 1), size) for size in range(8, 0, -1))
            right += next((text[start + size] == text[known] for start, size in matches if start >= 0), False)
    assert right / sum(map(len, replies)) < 0.6


@pytest.mark.parametrize("file", ["target", "target_with_mtp"])
def test_llama_cpp_gives_the_targets_log_probabilities(llama_cpp, trained, file):
    # Off the task the model is unsure, and its output depends on much more of the computation.
    noise = list(random.Random(0).randbytes(70))
    with greedy_completions(llama_cpp, getattr(trained, file)) as complete:
        for prompt in [*trained.prompts(2, 70), noise]:
            answer = complete(prompt=prompt, n_predict=24, n_probs=20)
            expected = log_softmax(trained.target_logits(prompt + answer["tokens"])[len(prompt) - 1 : -1], -1)
            for row, position in zip(expected, answer["completion_probabilities"], strict=True):
                found = {entry["id"]: entry["logprob"] for entry in position["top_logprobs"]}
                assert len(found) == 20
                np.testing.assert_allclose(list(found.values()), row[list(found)], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("which", "target", "draft", "least"),
    [
        ("mtp", "target_with_mtp", None, 0.85),
        ("mtp", "target", "mtp_side", 0.85),
        ("dflash2", "target", "dflash2", 0.85),
        ("dflash1", "target", "dflash1", 0.6),
    ],
)
def test_llama_cpp_accepts_most_drafts_and_rejects_some(acceptance_rates, which, target, draft, least):
    measured, predicted = acceptance_rates(which, target, draft)
    assert least < measured < 0.99
    assert measured == pytest.approx(predicted, abs=0.02)


@pytest.mark.parametrize(
    ("which", "target", "draft"),
    [
        ("mtp_zeroed_hidden", "mtp_zeroed_hidden", None),
        ("mtp_swapped_halves", "mtp_swapped_halves", None),
        ("dflash2_zeroed_features", "target", "dflash2_zeroed_features"),
    ],
)
def test_acceptance_falls_without_the_hidden_state(acceptance_rates, which, target, draft):
    measured, predicted = acceptance_rates(which, target, draft)
    assert measured < 0.65
    assert measured == pytest.approx(predicted, abs=0.02)


def test_single_drafts_are_what_the_acceptance_count_is_made_of(trained, prompts, replies):
    """`acceptance` shares one target pass among its rounds, and is the form that llama.cpp checks."""
    prompt, reply = prompts[1], replies[1]
    text = prompt + reply
    for which, length, draft in [
        ("mtp", 3, lambda tokens, count: trained.mtp_draft(tokens, count)),
        ("dflash1", 7, lambda tokens, count: trained.dflash_draft("dflash1", tokens, count)),
        ("dflash2", 7, lambda tokens, count: trained.dflash_draft("dflash2", tokens, count)),
    ]:
        known, accepted = len(prompt) + 1, 0
        while (count := min(length, len(text) - known - 1)) > 0:
            ids, logits = draft(text[:known], count)
            assert len(ids) == len(logits) == count
            agreed = int(np.cumprod(np.equal(ids, text[known : known + count])).sum())
            known, accepted = known + agreed + 1, accepted + agreed
        assert accepted == trained.acceptance(which, length, [prompt], [reply])[0]
