"""The arithmetic and the order of turns, on runners whose speeds are given."""

from dataclasses import astuple
from unittest.mock import Mock

import pytest

from localspec.bench.figures import Decoded, Timed, summarize
from localspec.bench.peer_build import assess_build
from localspec.bench.peer_runner import SETTINGS
from localspec.bench.plan import make_plan
from localspec.bench.screening import screen
from localspec.bench.turns import take_turns
from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError


class GivenSpeeds:
    name = "given"
    settings = SETTINGS

    def __init__(self, speed):
        self.speed = speed
        self.calls = []

    def refusal(self, setting):
        return "too old" if setting == "ngram-mod" else None

    def reply(self, setting, prompt, sampling, tokens):
        self.calls.append((setting, *prompt))
        return Decoded(tokens, tokens / self.speed(setting, sampling.temperature), tokens, 0, 0)


def test_a_category_pools_its_replies_and_the_mean_is_geometric():
    replies = [("a", Decoded(10, 1, 5, 10, 5)), ("a", Decoded(30, 3, 5, 30, 25)), ("b", Decoded(40, 1, 40, 0, 0))]
    row = summarize("runner", "setting", 0, [Timed(category, 0, 0, reply) for category, reply in replies])
    assert astuple(row.categories["a"]) == (10, 400, 4, 0.75)
    assert astuple(row.categories["b"]) == (40, 25, 1, None)
    assert astuple(row.mean) == pytest.approx((20, 100, 2, 0.75))


def test_replies_with_nothing_to_time_are_an_error():
    with pytest.raises(LocalspecError, match="'a' are too short"):
        summarize("runner", "setting", 0, [Timed("a", 0, 0, Decoded(0, 0.001, 1, 0, 0))])


def test_settings_take_turns_on_each_prompt():
    runner = GivenSpeeds(lambda *_: 1)
    entrants, step = [(runner, name) for name in "xyz"], Mock()
    take_turns(entrants, {"a": [[1], [2]], "b": [[3]]}, [Sampling(0)], 8, step, repetitions=2)
    turns = [runner.calls[start : start + 3] for start in range(0, len(runner.calls), 3)]
    assert list(map(sorted, turns)) == [[(name, prompt) for name in "xyz"] for prompt in (1, 2, 3, 1, 2, 3)]
    assert len({turn[0][0] for turn in turns}) > 1  # no setting always comes first
    assert [call.args for call in step.call_args_list] == [(done, 18) for done in range(18)]


def test_screening_finds_the_best_setting_for_each_temperature():
    speeds = {("ngram-cache", 0): 9, ("draft-simple probabilistic", 0.7): 7}
    peer = GivenSpeeds(lambda *key: speeds.get(key, 1))
    screening = screen(peer, {"a": [[1], [2]]}, make_plan({}, None, None, quick=False), Mock())
    assert screening.ranking(0)[0] == "ngram-cache"
    assert screening.ranking(0.7)[0] == "draft-simple probabilistic"
    assert "ngram-cache" in screening.ranking(0.7)
    assert screening.skipped == {"ngram-mod": "too old"}
    assert set(peer.calls) == {(name, 1) for name in SETTINGS if name != "ngram-mod"}


@pytest.mark.parametrize(
    ("features", "flags", "warning"),
    [
        ("SSE3 = 1 | AVX2 = 1 | FMA = 1", {"avx2", "fma"}, None),
        ("SSE3 = 1 | AVX2 = 0", {"avx2", "fma"}, "AVX2, FMA"),
        ("AVX2 = 1", {"avx2", "avx512f"}, "use AVX512,"),
        ("AVX512 = 1 | AVX512_VNNI = 1", {"avx512f", "avx512_vnni", "avx_vnni"}, None),
        ("", {"avx2"}, "did not name"),
    ],
)
def test_a_peer_below_the_machine_gets_a_warning(features, flags, warning):
    build = assess_build("b1", f"system_info: n_threads = 1 / 2 | CPU : {features} |\nAVX2 = 1\n", flags)
    assert [warning in text for text in build.warnings] == ([True] if warning else [])
