"""Loading on a card with defects: what steps down, what is said and remembered, and what a fault names."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.replies import open_engine, reply
from support.workers import Driver

from localspec.backends.choice import one_card
from localspec.backends.gpu import modules
from localspec.backends.gpu.checks import ladder
from localspec.backends.gpu.checks.isolation import Isolated
from localspec.backends.gpu.checks.self_test import Scope
from localspec.backends.gpu.checks.self_test_record import Record, take_faults
from localspec.backends.gpu.runtime import deadlines
from localspec.backends.gpu.runtime.hip import HipApi
from localspec.backends.gpu.runtime.native_driver import NativeDriver
from localspec.backends.gpu.variants import Variants
from localspec.engine.requests import EngineOptions, Request
from localspec.engine.worker.client import EngineWorker
from localspec.errors import LocalspecError

PROMPT = [5, 6, 7, 8, 3, 4] * 4
CONTEXT = 48  # too short for the lists of a long prefill, which are slow here


@pytest.fixture(autouse=True)
def records(emulator, tmp_path, monkeypatch):
    """A card that has never been tested."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "localspec/self-test"


@pytest.fixture
def load(small_model):
    """Returns the warnings, once the reply has been found to be the CPU's."""

    def load(family="llama", draft="none", **options):
        with open_engine(small_model(family), device="cpu") as engine:
            expected = reply(engine, PROMPT, max_tokens=4).ids
        with open_engine(small_model(family), draft, **{"device": "hip:0", "context": CONTEXT} | options) as engine:
            assert reply(engine, PROMPT, max_tokens=4).ids == expected
            assert ("kernels" in engine.info.device) == any("to the safe" in each for each in engine.info.warnings)
            return engine.info.warnings

    return load


@pytest.fixture
def passed_before(monkeypatch):
    """For tests of the later rungs."""
    monkeypatch.setattr(ladder.Ladder, "_failing_families", lambda *_: {})


def run(model, words):
    command = ["run", model, "a " * words, "--raw", "--device", "hip:0", "-c", str(2 * CONTEXT), "-n", "2"]
    done = subprocess.run([sys.executable, "-m", "localspec", *command], capture_output=True, text=True, check=False)
    return done.returncode, done.stderr


def test_a_sound_card_is_tested_once_on_what_the_model_uses(load, records, emulator):
    emulator.set_defects("delta_rule:abort", "route:abort", "quantize_rows:abort")
    assert load() == () and emulator.counters.graph_launches > 0
    [record] = (json.loads(path.read_text()) for path in records.glob("*.json"))
    assert (record["version"], record["weight_types"], record["safe_families"]) == (2, [8], {})
    first = emulator.counters.launches
    assert load() == () and emulator.counters.launches - first < first / 2


@pytest.mark.usefixtures("passed_before")
@pytest.mark.parametrize(("parallel", "device"), [(2, "hip:0"), (16, "hip:0"), (4, "hip:0,1")])
def test_the_lists_of_several_slots_are_rehearsed_too(load, emulator, small_model, parallel, device):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    options = {"draft": f"mtp,{small_model('qwen35')}", "parallel": parallel, "device": device}
    assert load("qwen35moe", **options) == ()


@pytest.mark.usefixtures("passed_before")
def test_a_list_that_is_wrong_only_as_a_graph_under_a_grammar_is_found(load, monkeypatch):
    replay = NativeDriver.replay

    def losing_the_samplers_graph(driver, prepared):
        if not (driver._in_graph(prepared) and prepared.launches[1].kernel == "summarize_rows"):
            replay(driver, prepared)

    monkeypatch.setattr(NativeDriver, "replay", losing_the_samplers_graph)
    [warning] = load()
    assert "for up to 16 rows under a grammar gives other bits as a graph" in warning


def test_a_batchs_list_that_is_wrong_only_as_a_graph_is_found(load, emulator):
    emulator.set_defects("gemv_64:partial:graph")
    assert load() == ()
    [warning] = load(parallel=4)
    assert "for up to 64 rows gives other bits as a graph" in warning


def test_another_card_runtime_build_or_type_is_tested_again(emulator, monkeypatch, tmp_path):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    rebuilt = tmp_path / "kernels_gfx1201_fast.hsaco"
    rebuilt.write_bytes(modules.code_object_path("gfx1201", False).read_bytes() + b"\0")

    def record(index=0, **scope):
        return Record.open([one_card(f"hip:{index}", print)], False, Variants(), Scope(**scope))

    record().save(safe_families={})
    assert record().safe_families == {}
    assert record(1).safe_families is record(cache_types=()).safe_families is None
    for owner, name, value in ((HipApi, "version", "9.9.9"), (modules, "code_object_path", rebuilt)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_, value=value: value)
            assert record().safe_families is None
    sound = json.loads(record().path.read_text())
    changed = (sound | change for change in ({"version": 1}, {"safe_families": {"gone": ""}}, {"unnamed_fault": "no"}))
    for damaged in ("", "[]", *map(json.dumps, changed)):
        record().path.write_text(damaged)
        assert record().safe_families is None


def test_a_cache_folder_that_cannot_be_written_stops_nothing(load, records, passed_before):
    records.parent.write_text("a file in the way")
    assert load() == ()


@pytest.mark.parametrize("effect", ["partial", "abort", pytest.param("fault", marks=pytest.mark.full)])
def test_only_the_family_that_fails_steps_down_and_every_load_says_so(load, emulator, effect):
    emulator.set_defects(f"merge_splits:{effect}:fast")
    [warning] = load()
    assert "STEPPED DOWN to the safe attention kernels" in warning and "doctor --report" in warning
    assert effect == "partial" or "in the kernel merge_splits, launch" in warning
    emulator.set_defects()
    assert load() == (warning,)
    [taken] = take_faults(one_card("hip:0", print))
    assert list(taken["safe_families"]) == ["attention"] and take_faults(one_card("hip:0", print)) == []


@pytest.mark.full
def test_two_cards_and_several_families_step_down_together(load, emulator):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    emulator.set_defects("gemv:fault:fast", "gemm_f16:fault:fast", "delta_rule:partial:fast")
    warnings = load("qwen35", "mtp", device="hip:0,1", split="tensor")
    families = [each.partition("to the safe ")[2].partition(" kernels")[0] for each in warnings]
    assert families == ["decode matmul", "f16 prefill matmul", "DeltaNet"]


def test_a_card_whose_safe_kernels_fail_too_is_refused_and_tried_again(load, emulator, records):
    emulator.set_defects("get_rows:partial")
    with pytest.raises(LocalspecError, match=r"even with the safe kernels.*has an error of.*\nUse --device cpu"):
        load()
    assert not records.exists()


def test_a_full_card_convicts_no_kernel(load, emulator, records, monkeypatch):
    """Another program takes its memory after the plan was made."""
    monkeypatch.setattr(ladder, "Isolated", lambda: emulator.set_cards("gfx1201:1") or Isolated())
    with pytest.raises(LocalspecError, match="is out of memory"):
        load()
    assert not records.exists()


@pytest.mark.parametrize(
    ("kernel", "device"),
    [("prepare_heads", "hip:0"), ("verify_rows", "hip:0"), ("concat", "hip:0"), ("delta_rule", "hip:0,1")],
)
def test_long_graphs_that_give_other_bits_step_down_to_plain_launches(load, emulator, passed_before, kernel, device):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    emulator.set_defects(f"{kernel}:partial:graph")
    [warning] = load("qwen35", "mtp", device=device, **{"split": "tensor"} if "," in device else {})
    assert "STEPPED DOWN to plain launches" in warning and "gives other bits as a graph" in warning


def test_a_runtime_without_graphs_steps_down_and_plain_launches_by_choice_do_not(
    load, emulator, passed_before, monkeypatch
):
    emulator.refuse_graphs()
    [warning] = load()
    assert "STEPPED DOWN to plain launches" in warning and "no graphs" in warning
    monkeypatch.setenv("LOCALSPEC_GRAPHS", "0")
    assert load() == ()
    monkeypatch.setenv("LOCALSPEC_GRAPHS", "off")
    with pytest.raises(LocalspecError, match="takes 0"):
        load()


def test_a_graph_that_hangs_at_load_ends_one_run_and_is_not_tried_again(
    load, small_model, emulator, passed_before, monkeypatch
):
    load()
    emulator.set_defects("attend:hang:graph")
    monkeypatch.setenv("LOCALSPEC_GPU_TIMEOUT", "3")
    status, err = run(small_model("llama"), 3)
    assert status == 1 and "did not finish its work within 3 s" in err and "was last given a graph of" in err
    [warning] = load()
    assert "its graphs faulted or hung at load" in warning


@pytest.mark.parametrize("effect", ["fault", "abort", pytest.param("hang", marks=pytest.mark.full)])
def test_a_late_fault_costs_the_worker_and_then_names_its_kernel(
    load, small_model, emulator, passed_before, monkeypatch, effect
):
    load()
    emulator.set_defects(f"attend_streaming:{effect}:position=40")
    monkeypatch.setenv("LOCALSPEC_GPU_TIMEOUT", "3")
    options = EngineOptions(str(small_model("llama")), device="hip:0", draft="none", context=CONTEXT, threads=1)
    with Driver(EngineWorker(options)) as worker:
        with pytest.raises(
            LocalspecError, match=r"was last given a graph of \d+ launches that ends with accept_drafts"
        ):
            worker.reply(Request([*PROMPT, *PROMPT[:20]], max_tokens=1))
        assert "each with a mark" in worker.load().warnings[0]
        with pytest.raises(LocalspecError, match=r"hip:0 was in the kernel attend_streaming, launch \d+ of \d+"):
            worker.reply(Request([*PROMPT, *PROMPT[:20]], max_tokens=1))
        assert worker.load().warnings == ()
        assert worker.reply(Request(PROMPT, max_tokens=1)).ids


def test_a_slow_card_gets_a_longer_deadline_unless_the_user_has_set_one(load, passed_before, monkeypatch):
    monkeypatch.setattr(deadlines, "_defaults", [30.0])
    monkeypatch.setattr(ladder, "time", SimpleNamespace(monotonic=iter([0, 10]).__next__))
    load()
    assert deadlines.timeout_seconds() == 900
    monkeypatch.delenv("LOCALSPEC_GPU_TIMEOUT")
    assert deadlines.timeout_seconds() == 200


@pytest.mark.parametrize("value", ["0", "-1", "soon", "inf", "nan"])
def test_a_timeout_that_is_no_time_is_refused(load, monkeypatch, value):
    monkeypatch.setenv("LOCALSPEC_GPU_TIMEOUT", value)
    with pytest.raises(LocalspecError, match="takes a number of seconds above 0"):
        load()
