"""localspec tune on the emulator, and the file that it saves."""

import dataclasses
import json
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from support.passes import loaded, relative_error, same_bits

from localspec.backends.choice import open_device
from localspec.backends.gpu.checks import self_test, speeds, tuning
from localspec.backends.gpu.checks.cases import ops
from localspec.backends.gpu.device import for_rows
from localspec.backends.gpu.layout import Layout
from localspec.backends.gpu.lowering import lower
from localspec.backends.gpu.tuning_file import read_tuning, tuning_path
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.cli.main import execute
from localspec.errors import LocalspecError
from localspec.program.batch import Span
from localspec.program.recorder import PassKind

SAMPLE = Path(__file__).with_name("tuning-1.json")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    tuning_path().parent.mkdir()


@pytest.fixture
def small(emulator, monkeypatch):
    """Workloads that the emulator can run, and a short self-test."""
    monkeypatch.setattr(speeds, "MIXER_OUTPUT", speeds.Shape("output", 64, 256, cycled_bytes=1))
    attention = tuning.attention_workload(1, 1, 32, [40])
    monkeypatch.setattr(tuning, "attention_workload", lambda **_: attention)
    matmuls = tuning.layer_matmuls(256, 256, 256)
    monkeypatch.setattr(tuning, "layer_matmuls", lambda **_: matmuls)
    delta_rule = tuning.delta_rule_workload(1, 1, 32)
    monkeypatch.setattr(tuning, "delta_rule_workload", lambda **_: delta_rule)
    monkeypatch.setattr(tuning, "passes_of", lambda span, _: [Span(span.position, min(span.rows, 8))])
    monkeypatch.setattr(tuning, "TURNS", 1)
    monkeypatch.setattr(tuning, "Scope", lambda: self_test.Scope((Type.F16,), (), ("DeltaNet",)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tuning_path().parent / "cache"))


def variants_in_use(name="hip:0", **options):
    device = open_device(name, tested=False, **options)
    device.close()
    return [card.variants for card in device.cards]


def test_the_winners_are_saved_beside_other_cards_used_and_reset(small, emulator, monkeypatch, capfd):
    tuning_path().write_text(SAMPLE.read_text())
    monkeypatch.setattr(tuning, "winner", lambda timings, _: timings[-1].value)
    assert execute(["tune", "--json"]) == 0
    contests = json.loads(capfd.readouterr().out)["contests"]
    assert {contest["variant"] for contest in contests} == CHOICES.keys()
    for contest in contests:
        assert [each["value"] for each in contest["timings"]] == list(CHOICES[contest["variant"]])
        assert all(each["milliseconds"] > 0 for each in contest["timings"])
    assert variants_in_use() == [Variants(**{name: values[-1] for name, values in CHOICES.items()})]
    assert variants_in_use(kernels="safe") == [Variants(graphs=False)]
    assert len(read_tuning()) == 2 and emulator.counters.device_bytes == 0
    assert execute(["tune", "--reset"]) == 0
    assert variants_in_use() == [Variants()]


def test_winners_that_fail_the_self_test_are_not_saved(small, emulator, monkeypatch, capfd):
    monkeypatch.setattr(tuning, "workloads", lambda: emulator.set_defects("save_hidden:partial") or [])
    assert execute(["tune"]) == 1
    assert "The fastest variants fail the self-test" in capfd.readouterr().err and not tuning_path().exists()


def test_what_the_environment_fixes_is_neither_timed_nor_saved(small, monkeypatch, capfd):
    monkeypatch.setenv("LOCALSPEC_GRAPHS", "0")
    monkeypatch.setenv("LOCALSPEC_PREFILL", "int8")
    assert execute(["tune", "--device", "hip:0"]) == 0
    assert CHOICES.keys() - capfd.readouterr().out.splitlines() == {"graphs", "prefill_rows"}
    [saved] = read_tuning().values()
    assert saved.graphs and "int8" not in tuning_path().read_text()
    assert variants_in_use() == [dataclasses.replace(saved, graphs=False, int8_prefill=True)]


@pytest.mark.parametrize("saved", ["128", "256", "null"])
@pytest.mark.parametrize(("switch", "int8"), [("", False), ("auto", False), ("f16", False), ("int8", True)])
def test_only_the_environment_turns_on_8_bit_prefill(emulator, monkeypatch, saved, switch, int8):
    text = SAMPLE.read_text().replace("AMD Radeon AI PRO R9700", "Emulated gfx1201")
    tuning_path().write_text(text.replace("null", saved))
    monkeypatch.setenv("LOCALSPEC_PREFILL", switch)
    assert variants_in_use() == [Variants(False, 96, int8)]
    assert variants_in_use(kernels="safe") == [Variants(graphs=False, int8_prefill=int8)]


def test_an_unknown_precision_is_refused(emulator, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_PREFILL", "8")
    with pytest.raises(LocalspecError, match="LOCALSPEC_PREFILL takes auto, f16 or int8, not '8'"):
        open_device("hip:0")


@pytest.mark.parametrize(("rival_ms", "expected"), [(9.9, 64), (9.7, 32), (11, 64)])
def test_the_default_loses_only_by_a_margin(rival_ms, expected):
    assert tuning.winner([tuning.Timing(32, rival_ms), tuning.Timing(64, 10)], 64) == expected


def test_the_real_workloads_tell_the_choices_apart():
    for workload in list(tuning.workloads())[1:]:  # graphs make the same launches
        launches = set()
        for value in CHOICES[workload.variant]:
            variants = Variants(**{workload.variant: value})
            lists = Layout([workload.program], variants).calls[workload.program]
            passes = (part for span in workload.spans for part in tuning.passes_of(span, variants))
            calls = (call for span in passes for call in for_rows(lists, span.rows))
            launches.add(tuple((call.kernel, call.grid, call.threads) for call in calls))
        assert len(launches) == len(CHOICES[workload.variant]), workload.variant


@pytest.mark.parametrize("groups", CHOICES["attention_groups"])
def test_attention_has_the_same_bits_at_any_row_count_with_every_choice(new_gpu, groups):
    rows = loaded(new_gpu(attention_groups=groups), ops.attention(16, 16, 32))  # two to eight splits
    expected = loaded("cpu", ops.attention(16, 16, 32)).in_passes_of()
    assert relative_error(rows.in_passes_of(kind=PassKind.DECODE), expected) < 0.0032
    assert same_bits(rows.afresh([Span(254 + i, 1) for i in range(3)]), rows.afresh([Span(254, 16)])[:3])


def test_no_choice_changes_a_launch_of_prefill():
    prefill = dataclasses.replace(tuning.attention_workload(24, 4, 256, [1024]).program, kind=PassKind.PREFILL)
    choices = (Variants(**{name: value}) for name, values in CHOICES.items() for value in values)
    assert len({tuple((call.kernel, call.grid) for call in lower(prefill, 16, each)) for each in choices}) == 1


def test_a_file_of_version_1_opens_and_two_cards_follow_the_first(emulator):
    tuning_path().write_text(SAMPLE.read_text().replace("AMD Radeon AI PRO R9700", "Emulated gfx1201"))
    emulator.set_cards("gfx1201:32624", "gfx1200:16000")
    assert variants_in_use("hip:0,1") == 2 * [Variants(False, 96)]
    assert variants_in_use("hip:1,0") == 2 * [Variants()]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this localspec reads 1"),
        ("96", "0", "attention_groups should be 32, 64, 96 or 128, not 0"),
        ("f16_rows", "int8_prefill", "int8_prefill is not a known key"),
        ("false", "0", "graphs should be true or false, not 0"),
        ('"graphs": false', '"gemv_kernel": "attend"', "gemv_kernel should be .*'gemv_cached', not 'attend'"),
        ("graphs", "graph", "graph is not a known key. Did you mean graphs"),
        ('"cards"', '"card"', "cards is missing"),
        ("null", "", "Expecting value"),
    ],
)
def test_a_wrong_file_is_refused_and_kept(emulator, old, new, message):
    tuning_path().write_text(text := SAMPLE.read_text().replace(old, new))
    with pytest.raises(LocalspecError, match=f"{message}.*\n.*tune --reset"):
        open_device("hip:0")
    assert execute(["tune"]) == 1 and tuning_path().read_text() == text


@pytest.mark.parametrize("arguments", [[], ["--device", "cpu"], ["--device", "hip:0,1"]])
def test_it_needs_one_card(arguments, capfd):
    assert execute(["tune", *arguments]) == 1
    assert "graphics card" in capfd.readouterr().err
