"""The intervals and the verdict, on simulated timings whose truth is known."""

import random
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from localspec.bench.entry import models_toml
from localspec.bench.figures import Decoded, Timed
from localspec.bench.intervals import speed_ratio, t_quantile
from localspec.bench.plan import TEMPERATURES, Setting, make_plan
from localspec.bench.plots import length_plot, position_plot, ranking_plot
from localspec.bench.ranking import rank
from localspec.bench.ranking_text import ranking_sections, verdict_section
from localspec.conversations.totals import Rate
from localspec.engine.events import LONGEST_DRAFT, ModelInfo
from localspec.engine.requests import EngineOptions
from localspec.program.operands import MAX_DRAFTS

PLAN = make_plan({"prompts": [None] * 3}, None, None, quick=True)


def simulated(speed, seed=0, noise=0.08, drafters=("mtp", "lookup")):
    """Prompts differ threefold, and the machine's speed drifts from turn to turn."""
    generator, turns = random.Random(seed), {setting: [] for setting in PLAN.settings(drafters)}
    for _ in range(PLAN.reply_repetitions):
        for prompt in range(3):
            for temperature in TEMPERATURES:
                drift = generator.lognormvariate(0, 0.3)
                for setting, replies in turns.items():
                    seconds = (1 + prompt) * drift * generator.lognormvariate(0, noise) / speed(setting)
                    positions = (Rate(9, 12), Rate(1, 1)) * bool(setting.drafters)
                    replies.append(Timed("prompts", prompt, temperature, Decoded(48, seconds, 12, 13, 10, positions)))
    return turns


def speeds(default, **others):
    named = {name.replace("_", " ").replace(" length", ", length"): value for name, value in others.items()}
    return lambda setting: named.get(setting.setting, default if setting.drafters else 1)


@pytest.mark.parametrize(
    ("probability", "freedom", "tabled"),
    [(0.975, 1, 12.706), (0.975, 6, 2.447), (0.9975, 8, 3.833), (0.975, 1000, 1.962)],
)
def test_t_quantiles_are_those_of_the_tables(probability, freedom, tabled):
    assert t_quantile(probability, freedom) == pytest.approx(tabled, abs=1e-3)


def test_an_interval_holds_the_truth_about_as_often_as_it_says():
    ratios = [speed_ratio(*list(simulated(speeds(2), seed, drafters=("mtp",)).values())[1::-1]) for seed in range(300)]
    assert 0.91 <= sum(each.low < 2 < each.high for each in ratios) / len(ratios) <= 0.98
    assert max(each.high / each.low for each in ratios) < 1.6  # neither the drift nor the prompts' spread is in it


def test_noise_changes_the_fastest_setting_but_seldom_the_winner():
    rankings = [rank(simulated(speeds(2), seed)) for seed in range(40)]
    assert len({each.standings[0].setting for each in rankings}) > 6
    assert Counter(each.winner for each in rankings)["all drafters"] >= 37
    assert all(each.remarks[0].startswith("Within the noise of the winner: ") for each in rankings)


@pytest.mark.parametrize(
    ("speed", "winner", "verdict"),
    [
        (speeds(1.2, all_drafters=2), "all drafters", "pays: mtp + lookup under the policy has 2.0"),
        (speeds(2, mtp_length_4=3), "mtp, length 4", "pays: mtp at length 4 has 3.0"),
        (speeds(2, mtp_length_4=3, mtp_alone=3), "mtp alone", "that of mtp + lookup under the policy"),
        (speeds(0.8), "plain", "does not pay here"),
        (speeds(1), "all drafters", "no difference here that is beyond the noise"),
    ],
)
def test_the_verdict(speed, winner, verdict):
    ranking = rank(simulated(speed, noise=0.001))
    assert ranking.winner == winner and verdict in ranking.verdict
    assert ranking.best.tokens_per_second == pytest.approx(ranking.standings[0].tokens_per_second, rel=0.01)


def test_it_says_which_drafter_is_best_alone_or_that_it_cannot_tell():
    assert rank(simulated(speeds(2, mtp_alone=4))).remarks[-1].startswith("The best drafter alone is mtp, at ")
    assert rank(simulated(speeds(2))).remarks[-1].endswith("are within the noise of each other.")
    assert "nothing to rank" in rank(simulated(speeds(1), drafters=())).verdict


def test_the_charts_fit_80_columns_and_a_name_stays_text():
    ranking = rank(simulated(speeds(2), drafters=("qwen3.8-27b-dflash2", "mtp", "<b>")))
    text = "\n".join(line for lines in (*ranking_sections(ranking), verdict_section(ranking, None)) for line in lines)
    assert max(map(len, text.split("\n"))) <= 80
    assert "75%  108/144" in text
    assert all("&lt;b&gt;" in plot(ranking) for plot in (ranking_plot, length_plot, position_plot))


@pytest.mark.parametrize(
    ("model", "name", "entry"),
    [("SmolLM2-1.7b", "smollm2-1.7b", {}), ("hf.co/a/B:Q8_0", "hf.co-a-b-q8_0", {"path": '~/my "models"/m.gguf'})],
)
def test_the_entry_names_a_model_that_has_none_and_leaves_out_the_home_folder(model, name, entry):
    folder = Path.home() / 'my "models"'
    sources = {"drafter_sources": {"small": str(folder / "small.gguf")}}
    info = ModelInfo(model if entry else name, folder / "m.gguf", "cpu", 1, 8, ("small",), 0, 0, 0, **sources)
    written = tomllib.loads(models_toml(Setting("", ("small",), 4), info, EngineOptions(model)))
    assert written == {"models": {name: entry | {"draft_only": ['~/my "models"/small.gguf'], "draft_len": 4}}}


def test_few_prompts_are_repeated_more():
    counts = [make_plan({"a": [None] * count}, None, None, quick=False).reply_repetitions for count in (1, 3, 8, 99)]
    assert counts == [9, 4, 2, 2]


def test_front_ends_know_the_longest_draft():
    assert LONGEST_DRAFT == MAX_DRAFTS
