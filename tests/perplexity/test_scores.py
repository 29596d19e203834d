import numpy as np
import pytest

from localspec.errors import LocalspecError
from localspec.perplexity.scores import BaseRows, log_softmax


def zipf_logits(generator, rows=64, vocabulary=50_000):
    """A tenth of the probability or more lies in tokens that are only sampled."""
    return (-1.2 * np.log(np.arange(1, vocabulary + 1)) + generator.normal(0, 0.5, (rows, vocabulary))).astype("f4")


@pytest.mark.parametrize("tail_only", [False, True])
@pytest.mark.parametrize("noise", [0.1, 2.0])
def test_the_kept_tokens_give_the_kl_divergence_of_whole_rows(noise, tail_only):
    generator = np.random.default_rng(0)
    logits = zipf_logits(generator)
    errors = generator.normal(0, noise, logits.shape).astype("f4")
    errors[:, : 1000 * tail_only] = 0
    base, model = log_softmax(logits, "base"), log_softmax(logits + errors, "model")
    exact = (np.exp(base.astype(float)) * (base - model)).sum(axis=1)
    kept = BaseRows.of(base, generator)
    assert len(kept.ids) < 0.03 * base.size
    found = kept.kl_divergence(model)
    assert found.mean() == pytest.approx(exact.mean(), rel=0.01)
    assert found == pytest.approx(exact, rel=0.25)
    assert not kept.kl_divergence(base).any()


def test_a_token_that_only_the_model_likes_counts_though_it_is_not_kept():
    base, model = (log_softmax(np.array([[0, logit]], "f4"), "tiny") for logit in (-30, 0))
    assert BaseRows.of(base, np.random.default_rng(0)).kl_divergence(model) == pytest.approx([np.log(2)], rel=0.02)


def test_the_base_may_have_more_padding():
    base = log_softmax(np.array([[1, 2, 3, -9]], "f4"), "base")
    model = log_softmax(np.array([[3, 2, 1]], "f4"), "model")
    divergence = BaseRows.of(base, np.random.default_rng(0)).kl_divergence(model)
    assert divergence == pytest.approx([1.1504], abs=1e-3)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_no_numbers_are_refused(value):
    with pytest.raises(LocalspecError, match="of tiny is not a number"):
        log_softmax(np.array([[0, value]], "f4"), "tiny")
