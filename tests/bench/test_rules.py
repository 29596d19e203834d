import numpy as np
import pytest
from support.replies import open_engine

from localspec.bench.rules import acceptances, rejection_acceptance, seeded_acceptance


def test_the_formulas_match_draws():
    target, draft = {0: 0.5, 1: 0.3, 2: 0.2}, {1: 0.6, 2: 0.1, 3: 0.3}
    races = np.random.default_rng(0).exponential(size=(200_000, 4))
    winners = [(np.array([each.get(i, 0) for i in range(4)]) / races).argmax(1) for each in (target, draft)]
    assert seeded_acceptance(target, draft) == pytest.approx(np.mean(winners[0] == winners[1]), abs=0.004)
    assert rejection_acceptance(target, draft) == pytest.approx(0.4)


def test_a_model_always_accepts_itself(tiny_llama):
    found = list(acceptances(open_engine(tiny_llama), open_engine(tiny_llama), "Hello"))
    assert len(found) > 1 and np.allclose(found, 1, atol=1e-3)
