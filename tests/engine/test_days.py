"""A cold engine with default options goes through seeded random days, and every reply is plain decoding's.

`LOCALSPEC_DAYS=N pytest -m full tests/engine/test_days.py` lives N more days with each drafter.
"""

import json
import os
import random
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

import pytest
from support.gguf_edit import edited, with_noisy_output
from support.tiny_models import make_gguf
from support.trained import task

from localspec.backends.device import Stopwatch
from localspec.cli.main import execute
from localspec.engine.engine import Engine
from localspec.engine.events import Finished, Progress, PromptTooLongError, Round
from localspec.engine.loading.devices import open_devices
from localspec.engine.requests import EngineOptions, Request, Sampling

MORE_DAYS = int(os.environ.get("LOCALSPEC_DAYS", "2"))
ROUNDING = 0.05  # of a log-probability, between a card and the CPU on F32 weights. Most days stay under 0.01
# What --draft auto finds in the model's file and beside it. Lookup is always there.
SETUPS = {
    "lookup": ("target",),
    "mtp": ("target_with_mtp",),
    "dflash2": ("target", "dflash2"),
    "mix": ("target_with_mtp", "dflash2"),
    "draft model": ("plain",),
    "hybrid draft model": ("target",),
}
SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "string", "maxLength": 30}}, "required": ["a"]},
    {"type": "array", "items": {"type": "integer"}, "minItems": 4},
    {"type": "string", "pattern": "^[A-Za-z0-7]{40}$"},
]


@dataclass(frozen=True)
class Scale:
    context: int  # the model's longest, and so the default. It ends inside a page
    longest_prompt: int
    longest_reply: int
    steps: int


LARGE, MEDIUM, SMALL = Scale(20_100, 20_000, 300, 30), Scale(5_100, 5_000, 200, 20), Scale(1_150, 1_100, 24, 10)
LONG, ONE_TOKEN, SHORT = "a long prompt", "one-token replies", "a short prompt"  # how a day opens


@dataclass(frozen=True)
class Turn:
    kind: str
    request: Request
    patience: int | None = None  # the times that the engine may ask before it hears of a cancel


class Day:
    """Makes each request from the conversations so far."""

    def __init__(self, seed, scale, end_token, other_kinds=()):
        self.rng, self._scale, self._end, self._other_kinds = random.Random(seed), scale, end_token, other_kinds
        self.texts = [[]]  # each prompt so far, with its reply

    def turns(self, opening):
        """Every day has every kind of turn, and a prompt of the greatest length."""
        rng, scale = self.rng, self._scale
        if opening == ONE_TOKEN:
            for _ in range(40):
                yield Turn("one token", self._request([*self.texts[-1], *self._words(2)], 1))
        first = scale.longest_prompt if opening == LONG else rng.randint(1, 30)
        yield Turn("new", self._request(self._words(first), min(60, scale.longest_reply)))
        always = [
            *self._other_kinds,
            "new",
            "continue",
            "edit",
            "retry",
            "cancel",
            "grammar",
            "uncached",
            "full",
            "one word",
        ]
        kinds = always + rng.choices([*always[:-2], "continue", "edit"], k=scale.steps - len(always))
        rng.shuffle(kinds)
        for kind in kinds:
            yield from self._turns(kind)

    def _turns(self, kind):
        rng, scale = self.rng, self._scale
        earlier = self.texts[-min(len(self.texts), rng.choice([1, 1, 1, 2, 3, 8]))]
        added = self._words(self._size(scale.longest_prompt // 8))
        match kind:
            case "new":
                yield Turn(kind, self._request(added))
            case "one word":
                yield Turn(kind, self._request(added[:1]))
            case "continue":
                yield Turn(kind, self._request(earlier + added))
            case "edit":
                kept = len(earlier) - self._size(len(earlier) or 1)
                kept = rng.choice([kept, kept, kept // 256 * 256])
                yield Turn(kind, self._request(earlier[:kept] + added + earlier[kept:][: rng.choice([0, 200])]))
            case "retry":
                yield Turn(kind, self._request(earlier[: -rng.randint(1, 40)] or added))
            case "cancel":  # as a harness does, it then asks again
                request = self._request(earlier + added, scale.longest_reply, stop=())
                yield Turn(kind, request, patience=self._size(12) - 1)
                yield Turn("retry", self._request(request.prompt))
            case "unseeded":
                yield Turn(kind, replace(self._request(earlier + added), sampling=Sampling()))
            case "grammar":
                yield Turn(kind, self._request(earlier + added, schema=rng.choice(SCHEMAS), ignore_eos=False))
            case "uncached":
                yield Turn(kind, self._request((earlier + added)[: scale.longest_prompt // 8], cache_prompt=False))
            case "full":
                longest = max(self.texts, key=len)[: scale.longest_prompt]
                prompt = (longest + self._words(scale.context))[: scale.context - self._size(scale.longest_reply // 4)]
                yield Turn(kind, replace(self._request(prompt, stop=()), prompt=prompt, max_tokens=None))
                yield Turn("too long", Request((self.texts[-1] + added)[: scale.context + rng.randrange(2)]))

    def _request(self, prompt, tokens=None, **fields):
        rng = self.rng
        seeded = Sampling(seed=rng.randrange(99), temperature=rng.choice([None, 1.3]), presence_penalty=rng.random())
        sampling = rng.choice([Sampling(temperature=0), seeded])
        fields = {"ignore_eos": True, "top_logprobs": 3, "stop": rng.choice([(), (), ("3", "th")])} | fields
        tokens = tokens or rng.choice([1, self._size(self._scale.longest_reply), self._size(self._scale.longest_reply)])
        return Request(prompt[: self._scale.longest_prompt], sampling, tokens, **fields)

    def _size(self, most):
        """From 1 to `most`, with each order of magnitude as likely as the next."""
        return min(most, int((most + 1) ** self.rng.random()))

    def _words(self, count):
        """Text that the trained drafters know, in turns of about 400 tokens."""
        steps = islice(task.recite(random.Random(self.rng.random())), count)
        return [self._end if self.rng.random() < 1 / 400 else step.token for step in steps]


@dataclass(frozen=True)
class Outcome:
    finished: Finished
    rounds: list[Round]
    chunks: int  # of prefill

    @property
    def tokens(self):
        """Each with its log-probability, and the likeliest others with theirs."""
        return [token for each in self.rounds for token in each.tokens]


def finish(engine, request, patience=None):
    asked = Counter()

    def cancelled():
        asked["times"] += 1
        return patience is not None and asked["times"] > patience

    *events, finished = engine.generate(request, cancelled)
    chunks = sum(isinstance(event, Progress) and event.done > 0 for event in events)
    return Outcome(finished, [event for event in events if isinstance(event, Round)], chunks)


def live(engine, day, opening, check):
    """`check` gets each turn and its reply. Returns the tokens that each drafter gave, and those of the cache."""
    saved = Counter()
    for turn in day.turns(opening):
        if turn.kind == "too long":
            with pytest.raises(PromptTooLongError):
                finish(engine, turn.request)
            continue
        outcome = finish(engine, turn.request, turn.patience)
        check(turn, outcome)
        finished = outcome.finished
        assert turn.request.cache_prompt or finished.timings.cache_n == 0
        assert turn.patience is not None or finished.finish_reason != "cancelled"
        day.texts.append([*finished.prompt_ids, *finished.ids])
        assert turn.kind != "full" or len(day.texts[-1]) == engine.info.context
        saved["cache"] += finished.timings.cache_n
        for each in outcome.rounds:
            saved[each.drafter] += each.accepted
    return saved


def check_equal(outcome, plain):
    assert outcome.tokens == plain.tokens[: len(outcome.finished.ids)]
    if outcome.finished.finish_reason != "cancelled":
        assert replace(outcome.finished, timings=plain.finished.timings) == plain.finished


class PlainDecoding:
    """No drafter, and no prefix cache but for the one sequence that it holds: it never rewinds, restores or copies.

    On the CPU a prompt's bits do not depend on how its prefill is cut, so this is a cold engine's answer.
    """

    def __init__(self, model):
        self._engine = Engine(EngineOptions(str(model), device="cpu", draft="none", threads=1, cache_ram=0))
        self._held = ()

    def reply(self, request):
        if tuple(request.prompt[: len(self._held)]) != self._held:
            self._engine.reset_cache()
        outcome = finish(self._engine, replace(request, cache_prompt=True))
        self._held = (*outcome.finished.prompt_ids, *outcome.finished.ids)
        return outcome


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    small = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
    return make_gguf(tmp_path_factory.mktemp("plain"), "qwen3", "F32", **small, num_key_value_heads=1)


@pytest.fixture
def install(trained, plain_model, tmp_path, monkeypatch):
    """Puts a setup's files where --draft auto finds them. Returns the model's name, its path and its end token."""

    def install(setup, scale):
        target, *side = SETUPS[setup]
        source, key, end = (plain_model, "qwen3", 2) if target == "plain" else (getattr(trained, target), "qwen35", 260)
        model = edited(source, tmp_path / "tiny-F32.gguf", {f"{key}.context_length": scale.context})
        for name in side:
            shutil.copyfile(getattr(trained, name), tmp_path / f"tiny-{name}-F32.gguf")
        if not setup.endswith("draft model"):
            return str(model), model, end
        draft = with_noisy_output(model, tmp_path / "draft.gguf")
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        (tmp_path / "localspec").mkdir()
        (tmp_path / "localspec/models.toml").write_text(f'[models.mine]\npath = "{model}"\ndraft = ["{draft}"]\n')
        return "mine", model, end

    return install


def open_as_if_large(options, seed):
    """Its passes report the uneven times of a large model and small drafters, so the policy drafts, and repeatably."""
    rng, device = random.Random(seed), open_devices(options, pytest.fail)
    load, run, of_target = device.load, device.run, []

    def modelled_run(program, span):
        run(program, span)
        share = 1 if program in of_target else 0.05
        return Stopwatch(0.03 * share * max(1 + span.rows / 30, span.rows / 100) * rng.lognormvariate(0, 0.1))

    device.load = lambda placement, progress: (of_target.extend(placement.programs[:3]), load(placement, progress))
    device.run = modelled_run
    return Engine(options, device=device)


def days(scale, *usual):
    """The usual days, and for the full suite some of this scale with every setup."""
    setups = [setup for setup in SETUPS for _ in range(MORE_DAYS)]
    more = [(setup, (LONG, ONE_TOKEN, SHORT)[seed % 3], scale, seed) for seed, setup in enumerate(setups, 100)]
    cases = [*usual, *(pytest.param(*each, marks=pytest.mark.full) for each in more)]
    return pytest.mark.parametrize(
        ("setup", "opening", "scale", "seed"), cases, ids=lambda each: getattr(each, "longest_prompt", None)
    )


def check_not_idle(engine, saved):
    """A day in which nothing was drafted or resumed would show nothing."""
    neural = [name for name in engine.info.drafters if name != "lookup"]
    assert not engine.info.warnings and saved["cache"] > 0
    assert sum(saved[name] for name in neural or ["lookup"]) > 0, saved


@days(
    LARGE,
    ("mix", LONG, LARGE, 0),
    ("mtp", ONE_TOKEN, MEDIUM, 1),
    ("dflash2", LONG, MEDIUM, 2),
    ("lookup", SHORT, MEDIUM, 3),
    ("draft model", LONG, MEDIUM, 4),
    ("hybrid draft model", ONE_TOKEN, MEDIUM, 5),
)
def test_a_day_on_the_cpu(install, seeded_keys, setup, opening, scale, seed):
    name, model, end = install(setup, scale)
    plain = PlainDecoding(model)

    def check(turn, outcome):
        if turn.kind != "unseeded":  # which has no one answer. What it leaves in the cache is checked by later turns
            check_equal(outcome, plain.reply(turn.request))

    with open_as_if_large(EngineOptions(name, threads=1), seed) as engine:
        assert engine.info.context == scale.context
        check_not_idle(engine, live(engine, Day(seed, scale, end, ["unseeded"]), opening, check))


@days(SMALL, ("mix", LONG, SMALL, 0), ("draft model", ONE_TOKEN, SMALL, 1))
def test_a_day_on_the_gpu_kernels(card, install, setup, opening, scale, seed):
    """A card may round cached text differently from the same text prefilled. So plain decoding lives the same day, and
    must give the same bits. What both of their caches could get wrong shows against plain decoding on the CPU."""
    name, model, end = install(setup, scale)
    twin, on_cpu = Engine(EngineOptions(str(model), device=card, draft="none", threads=1)), PlainDecoding(model)

    def check(turn, outcome):
        request, patience = turn.request, None
        if outcome.finished.finish_reason == "cancelled":  # the twin must stop at the same place
            request = replace(request, max_tokens=len(outcome.tokens) or 1)
            patience = None if outcome.tokens else min(turn.patience, outcome.chunks)
        plain = finish(twin, request, patience)
        assert plain.finished.timings.cache_n == outcome.finished.timings.cache_n
        check_equal(outcome, plain)
        for token, expected in zip(outcome.tokens, on_cpu.reply(request).tokens, strict=False):
            ours, theirs = ([each.logprob for each in one.top] for one in (token, expected))
            assert ours == pytest.approx(theirs, abs=ROUNDING)
            if token.id != expected.id:  # a near tie
                break

    with twin, open_as_if_large(EngineOptions(name, device=card, threads=1), seed) as engine:
        assert engine.info.context == scale.context
        check_not_idle(engine, live(engine, Day(seed, scale, end), opening, check))


def test_run_answers_a_first_prompt_of_16000_tokens(install, trained, capfd):
    """With the real clock, and no option but the reply's length and temperature."""
    name, _, _ = install("mix", LARGE)
    text, replies = bytes(trained.prompts(1, 16_000)[0]).decode(), []
    for draft in ([], ["--draft", "none"]):
        assert execute(["run", name, text, "-n", "40", "--temp", "0", "--json", *draft]) == 0
        replies.append(json.loads(capfd.readouterr().out))
    drafted, plain = replies
    assert drafted["timings"]["prompt_n"] > 15_900 and drafted["ids"] == plain["ids"] and len(plain["ids"]) == 40
