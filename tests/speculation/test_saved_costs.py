"""The costs of passes outlast a run. Times here are modelled, never measured."""

from pathlib import Path

import pytest
from support.devices import ModelledDevice
from support.replies import generate, open_engine

from localspec.program.operands import MAX_STEP_ROWS
from localspec.speculation.pass_costs import PassCosts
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
        *(('"version": 1', f'"version": {each}') for each in (0, 3)),
        ("}]}", ""),
        ('"costs": [', '"costs": [7, '),
        *(("0.04", each) for each in ("0", "1e-320", "1e308", "NaN", "1e999", "9" * 400, '"1"', "null")),
        *(('"rows": 4', f'"rows": {each}') for each in ("0", "4.5", "[]")),
    ],
)
def test_a_damaged_file_means_measuring_afresh(old, new):
    assert not read(VERSION_1.replace(old, new))


def test_a_reply_needs_no_cache_folder(tiny_llama, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny_llama))
    with open_engine(tiny_llama, "lookup") as engine:
        assert len(generate(engine, [3, 4, 5], max_tokens=5)[1].ids) == 5


def test_costs_come_back_as_they_were_saved():
    costs, saved = PassCosts(), SavedCosts({})
    for rows in (1, 4, 16, 9):
        costs.observe(rows, 0.05 + 0.01 * rows)
    saved.write(costs)
    assert saved.read().up_to(MAX_STEP_ROWS) == pytest.approx(costs.up_to(MAX_STEP_ROWS))
