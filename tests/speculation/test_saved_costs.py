"""The costs of passes outlast a run. Times here are modelled, never measured."""

import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.devices import ModelledDevice
from support.replies import generate, open_engine

from localspec.program.operands import MAX_STEP_ROWS
from localspec.speculation.pass_costs import Cost, PassCosts
from localspec.speculation.saved_costs import SavedCosts

VERSION_1 = Path(__file__).with_name("pass-costs-1.json").read_text()


def read(text):
    saved = SavedCosts({})
    saved.path.parent.mkdir(parents=True, exist_ok=True)
    saved.path.write_text(text)
    return saved.read()


def test_a_second_run_drafts_from_its_first_round(tiny_llama):
    def first_round(**options):
        with open_engine(tiny_llama, tiny_llama, on=ModelledDevice(draft_share=0.1), **options) as engine:
            return generate(engine, [3, 4, 5], max_tokens=20)[0][0]

    assert first_round().drafted == 0
    assert first_round().drafted > 0
    assert first_round(cache_type_k="q8_0").drafted == 0


def test_costs_are_saved_only_after_a_reply_has_ended(tiny_llama):
    folder, engine = SavedCosts({}).path.parent, open_engine(tiny_llama, "lookup")
    generate(engine, [3, 4, 5], max_tokens=5)
    assert not folder.exists() and engine.has_work
    assert engine.step() == [] and not engine.has_work and len(list(folder.glob("*.json"))) == 1


def test_version_1_opens():
    assert read(VERSION_1).up_to(4) == pytest.approx([0.04, 0.05, 0.06, 0.07])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 1', '"version": 2'),
        ("}]}", ""),
        ('"costs": [', '"costs": [7, '),
        *(("0.04", each) for each in ("0", "1e-320", "1e308", "NaN", "1e999", "9" * 400, '"1"', "null")),
        *(('"rows": 4', f'"rows": {each}') for each in ("0", "4.5", "[]")),
        ('"age": 3', '"age": -9999'),
    ],
)
def test_a_damaged_file_means_measuring_afresh(old, new):
    assert not read(VERSION_1.replace(old, new))


def test_a_reply_needs_no_cache_folder(tiny_llama, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny_llama))
    with open_engine(tiny_llama, "lookup") as engine:
        assert len(generate(engine, [3, 4, 5], max_tokens=5)[1].ids) == 5


def test_earlier_costs_follow_the_speed_of_this_run():
    costs = PassCosts([Cost(1, 1, 0), Cost(3, 2, 0)])
    costs.observe(1, 10)
    assert costs.up_to(3) == [10, 15, 20]
    costs.observe(1, 2)
    assert costs.up_to(3) == [2, 3, 4]


def test_a_wrong_cost_does_not_live_on_through_short_runs():
    costs = PassCosts([Cost(1, 1, 0), Cost(2, 50, 0)])
    for _ in range(PassCosts.LIFETIME + 1):
        assert costs.up_to(2)[1] == 50
        costs.observe(1, 1)
        costs = PassCosts(costs.known())
    assert costs.up_to(2)[1] < 1.1


ROWS = st.integers(1, MAX_STEP_ROWS)
SAVED = st.builds(Cost, ROWS, st.floats(PassCosts.SHORTEST, PassCosts.LONGEST), st.integers(0, PassCosts.LIFETIME))


@given(st.lists(SAVED, unique_by=lambda cost: cost.rows), st.lists(st.tuples(ROWS, st.floats()), max_size=6), ROWS)
def test_any_part_of_the_costs_gives_an_estimate_for_every_row_count(saved, timed, most):
    costs = PassCosts(saved)
    for rows, seconds in timed:
        costs.observe(rows, seconds)
    estimates = costs.up_to(most)
    assert len(estimates) == most and all(0 <= each < math.inf for each in estimates)
    assert not costs or min(estimates) > 0
