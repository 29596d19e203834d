"""A missing measurement means a prior, never an error."""

import pytest
from support.devices import ModelledDevice
from support.replies import acceptance, open_engine, reply

from localspec.backends.device import Stopwatch
from localspec.cache.sequence import CachedSequence
from localspec.speculation.drafter import Estimator, Offer
from localspec.speculation.policy import Candidate, Policy


@pytest.fixture(params=["mtp", "dflash2", "target"])
def cold_engine(request, trained):
    draft = getattr(trained, request.param, "mtp")
    return lambda device: open_engine(trained.target_with_mtp, draft, on=device, context=8192)


def check_drafts(engine, prompt):
    drafted = reply(engine, prompt, max_tokens=60)
    assert drafted.ids == reply(engine, prompt, max_tokens=60, drafters=[]).ids
    return drafted


def test_a_first_prompt_of_many_passes(cold_engine, trained):
    engine = cold_engine(ModelledDevice(draft_share=0.001))
    assert check_drafts(engine, trained.prompts(1, 4500)[0]).timings.draft_n > 0


def test_forty_replies_of_one_token_and_then_a_longer_one(cold_engine, trained):
    engine, (*short, last) = cold_engine(ModelledDevice()), trained.prompts(41, 30)
    for prompt in short:
        reply(engine, prompt, max_tokens=1)
    assert acceptance(check_drafts(engine, last)) > 0.3


@pytest.mark.parametrize("seconds", [0.0, -1.0, float("nan")])
def test_a_device_whose_timer_fails(cold_engine, trained, seconds):
    device = ModelledDevice()
    run = device.run
    device.run = lambda *arguments: (run(*arguments), Stopwatch(seconds))[1]
    check_drafts(cold_engine(device), trained.prompts(1, 30)[0])


def test_a_draft_whose_probability_has_fallen_to_nothing():
    class Drafter(Estimator):
        def new_estimator(self):
            return self

        def offer(self, sequence, most):
            return Offer([0.9, 0.0, 0.0], [0.1, 0.2, 0.3], probs_by_bucket=[0.5], stepwise=True)

    policy = Policy()
    policy.costs.observe(1, 1.0)
    assert min(policy.choose([Candidate(CachedSequence([0]), [Drafter()], 100)])[0].rule.go_on_floors) > 1
