"""Drives the engine, and puts drafters of a test's own making into it."""

from collections import deque
from dataclasses import replace
from itertools import cycle

import numpy as np

from localspec.engine.engine import Engine
from localspec.engine.events import Round
from localspec.engine.requests import EngineOptions, Request, Sampling
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, LONGEST_MATCH, StopRule
from localspec.speculation.drafter import Estimator, HostDrafter, Offer
from localspec.speculation.policy import Choice, Policy

GREEDY = Sampling(temperature=0)


def open_engine(model, draft="none", *, on=None, **options):
    return Engine(EngineOptions(str(model), draft=str(draft), **{"context": 1024, "threads": 1} | options), device=on)


def generate(engine, prompt, sampling=GREEDY, max_tokens=48, **fields):
    """The rounds and the result."""
    *events, finished = engine.generate(Request(prompt, sampling, max_tokens, **{"ignore_eos": True} | fields))
    return [event for event in events if isinstance(event, Round)], finished


def reply(*arguments, **fields):
    return generate(*arguments, **fields)[1]


def acceptance(finished):
    return finished.timings.draft_n_accepted / finished.timings.draft_n


def fix_length(engine, length):
    """As --draft-len does, without loading again."""
    engine.scheduler.policy = Policy(fixed_length=length)


class _RulesInTurn(Policy):
    def __init__(self, length, rules):
        super().__init__(fixed_length=length)
        self._turns = deque(rules)

    def choose(self, *arguments):
        turns = zip(super().choose(*arguments), cycle(self._turns))
        return [replace(choice, rule=rule) for choice, rule in turns]

    def observe(self, *arguments):
        self._turns.rotate(-1)  # once a step
        return super().observe(*arguments)


def fix_rules(engine, length, rules):
    """Each round asks for `length` drafts, under the next of these rules."""
    engine.scheduler.policy = _RulesInTurn(length, rules)


def check_early_stops(engine, prompt, sampling, plain, drafter):
    """Stops drafts of 4 in each way. The reply must be the plain one, and each round as long as its rule allows."""
    sure = [1] * CONFIDENCE_BUCKETS
    rules = [StopRule(sure, go_on_floors=[0, 2]), StopRule(sure, [2]), StopRule(sure, [0, 2]), StopRule()]
    fix_rules(engine, 4, rules)
    rounds, stopped = generate(engine, prompt, sampling, len(plain.ids), drafters=[drafter])
    assert (stopped.ids, stopped.logprobs) == (plain.ids, plain.logprobs)
    left = len(plain.ids) - np.cumsum([0, *(len(each.ids) for each in rounds[:-1])])
    assert [each.drafted for each in rounds] == np.minimum(np.resize([2, 0, 1, 4], len(rounds)), left - 1).tolist()
    return stopped


def extended(drafter, asked, length):
    """The choice of `asked` drafts, which a match of any size extends to `length`."""
    rule = StopRule([1] * CONFIDENCE_BUCKETS, [*[0] * length, 2], [*[0] * (asked - 1), 2], [1] * LONGEST_MATCH)
    return Choice(drafter, length, rule, length - asked)


class Extending(Policy):
    """Extends drafts of one or two tokens as far as the reply has room for."""

    def choose(self, batch):
        return [
            extended(own, 1 + len(sequence.tokens) % 2, min(15, left - 1)) if left > 2 else Choice()
            for sequence, [own], left, _ in batch
        ]


def check_extensions(engine, prompt, sampling, plain, drafter):
    """The reply must be the plain one, and some extension must be accepted in part."""
    engine.scheduler.policy = Extending()
    rounds, finished = generate(engine, prompt, sampling, len(plain.ids), drafters=[drafter])
    assert (finished.ids, finished.logprobs) == (plain.ids, plain.logprobs)
    assert any(2 < each.accepted < each.drafted for each in rounds)


class ScriptedDrafter(HostDrafter, Estimator):
    """Proposes script(position) for each position. Making one adds it to the engine, if there is one."""

    name, probability = "scripted", 0.9

    def __init__(self, engine, script):
        self.script = script
        if engine:
            engine.runner.programs.drafters.append(self)

    def new_estimator(self):
        return self

    def offer(self, sequence, most):
        return Offer([self.probability] * most, [0.0] * most)

    def drafts(self, sequence, count):
        return [self.script(len(sequence.tokens) + index) for index in range(count)]
