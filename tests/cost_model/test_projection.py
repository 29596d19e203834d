"""The 27B's projections. Tests guard counts and others' measurements, and set no limit on a forecast of time."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import pytest

from localspec.cli.main import execute
from localspec.cost_model import details, summary, timing
from localspec.cost_model.anchors import anchors
from localspec.cost_model.pricing import Range, known_contents
from localspec.cost_model.rates import FAVOURABLE
from localspec.cost_model.tracing import wave
from localspec.cost_model.tracing.binding import bind
from localspec.cost_model.tracing.flow import flow_of
from localspec.cost_model.tracing.launch import trace_launch
from localspec.cost_model.tracing.workgroup import issue_cycles
from localspec.cost_model.workloads import LONG, MODEL, SHORT, Deployment, Setup
from localspec.program.batch import Batch, Span
from localspec.program.planner import weight_bytes_read

QUICK = "MXFP4"  # it has one type of weight, and so few launches that differ
KV_BYTES = 16 * 4 * 256 * 2 * 2  # of a position in f16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def deployed(folder):
    return cache(partial(Deployment, folder))


def total(priced, name):
    return sum(getattr(cost.bytes, name) for _, cost in priced)


def test_every_published_anchor_is_met_within_15_percent(folder):
    found = anchors(folder)
    assert sum(each.role == "prediction" for each in found) >= 8
    assert {each.name: each.miss for each in found if abs(each.miss) > 0.15} == {}


def test_a_round_reads_its_weights_once_and_little_else_in_few_launches(deployed):
    deployment = deployed(Setup(MODEL))
    found, weights = deployment.round(SHORT), weight_bytes_read(deployment.programs.verify)
    assert 16e9 < weights < total(found.target, "read") < 1.05 * weights and total(found.drafter, "read") < 2e9
    assert 5 * 64 < len(found.target) <= 420 and len(found.drafter) <= 120
    assert total(found.target, "written") < 1.3 * 48 * 48 * 128 * 128 * 4  # DeltaNet's state


@pytest.mark.parametrize(("cache_type", "share"), [("f16", 1), ("q8_0", 17 / 32)])
def test_a_long_context_adds_one_read_of_its_cache_and_no_wait_for_each_chunk(deployed, cache_type, share):
    short, long = (deployed(Setup(QUICK, cache_type=cache_type)).round(each).target for each in (SHORT, LONG))
    assert total(long, "read") - total(short, "read") == pytest.approx(share * KV_BYTES * (LONG - SHORT), rel=0.02)
    assert max(cost.favourable.exposed_waits for call, cost in long if call.kernel.startswith("attend")) < 20


@pytest.mark.parametrize(("int8", "operations"), [(False, 512), (True, 1024)])
def test_the_traced_products_of_a_gemm_are_those_of_its_shape(deployed, int8, operations):
    kernel = "gemm_int8" if int8 else "gemm_f16"
    gemms = [each for each in deployed(Setup(QUICK, int8=int8)).prefill(0, 1024).target if each[0].kernel == kernel]
    assert len(gemms) > 200
    for call, cost in gemms:
        weights = sum(each.outputs * each.source.inputs for each in call.arguments["outputs"]["segments"])
        # In int8 it may also round the next matmul's weights, with up to two products in f16 for each 256.
        later = call.arguments.get("next") or {"slots": 0, "width": 0}
        rounding = 2 * 16 * later["slots"] * 64 * later["width"] / 256
        assert 0.99 < cost.matrix_cycles / (needed := 2 * 1024 * weights / operations) < 1.03 + rounding / needed
        assert cost.bytes.l2 > 3 * cost.bytes.read  # every tile of rows reads the weights again


def test_the_traced_products_of_attention_grow_as_the_scores_and_the_values_need(deployed):
    near, far = (deployed(Setup(QUICK)).prefill(context).target for context in (0, 64 << 10))
    added = sum(cost.matrix_cycles for _, cost in far) - sum(cost.matrix_cycles for _, cost in near)
    # Nothing reads the output of the last of the 16 layers.
    assert added * 512 == pytest.approx(15 * 4 * 2048 * 24 * 256 * (64 << 10), rel=0.05)


def test_skipping_turns_changes_no_count_in_any_kernel(deployed, monkeypatch):
    """If this fails, a loop changes its course in a way that the tracer does not see coming."""
    launches = {}
    for int8, name, span in (
        (False, "verify", Span(20_000, 8, 4, 8)),
        *((i, "prefill", Span(20_000, 600)) for i in (False, True)),
    ):
        deployment = deployed(Setup(QUICK, int8=int8))
        program = getattr(deployment.programs, name)
        contents = known_contents(program.limits, Batch(span))
        launches |= {(call.kernel, name): (bind(call), contents) for call in deployment.launches(program, span.rows)}

    def cycles():
        return {
            (key, index): issue_cycles(wave.trace_wave(flow_of(each.kernel), each.memory(contents), (0, 0, 0), index))
            for key, (each, contents) in launches.items()
            for index in {0, each.threads // 32 - 1}
        }

    skipping = cycles()
    monkeypatch.setattr(wave._Wave, "_skip_ahead", lambda *_: False)
    assert len(launches) > 15 and skipping == pytest.approx(cycles(), rel=0.02)


def test_each_kind_of_rate_bears_on_the_launches_that_it_should(deployed):
    def slowed(program, span, kernel, **rates):
        call = [each for each in deployment.launches(program, span.rows) if each.kernel.startswith(kernel)][-1]
        launch = bind(call)
        work = trace_launch(launch, launch.memory(known_contents(program.limits, Batch(span))))
        return (
            timing.time_launch(work, replace(FAVOURABLE, **rates)).seconds
            / timing.time_launch(work, FAVOURABLE).seconds
        )

    deployment = deployed(Setup(QUICK))
    head, gemm = (
        (deployment.programs.verify, Span(SHORT, 8), "gemv"),
        (deployment.programs.prefill, Span(0, 1024), "gemm"),
    )
    halved_read, halved_clock = {"read": FAVOURABLE.read / 2}, {"matrix_clock": 1e9}
    assert slowed(*head, **halved_read) > 1.9 > 1.1 > slowed(*gemm, **halved_read)
    assert slowed(*gemm, **halved_clock) > 1.9 > 1.3 > slowed(*head, **halved_clock)
    assert slowed(*head[:2], "accept_drafts", infinity_cache_wait=1e-6) > 1.5


def test_a_batch_reads_the_weights_once_and_a_lone_request_has_the_same_launches_on_four_slots(deployed):
    one, alone, together = (
        deployed(Setup(QUICK, slots=slots)).round(SHORT, 7, n) for slots, n in ((1, 1), (4, 1), (4, 4))
    )
    assert Counter(call.kernel for call, _ in alone.target) == Counter(call.kernel for call, _ in one.target)
    own = 48 * 48 * 128 * 128 * 4 + KV_BYTES * SHORT
    assert 3 * own < total(together.target, "read") - total(alone.target, "read") < 4 * own


def test_four_cards_send_half_as_much_again_as_two_and_are_faster(deployed):
    """In a prefill, whose packets fill whole workgroups. The model counts a partial one as full."""
    two, four = (deployed(Setup(cards=cards)).prefill(0) for cards in (2, 4))
    assert total(four.target, "bus") == pytest.approx(1.5 * total(two.target, "bus"), rel=0.02)
    assert four.seconds.middle < two.seconds.middle


def test_paroquants_rotations_add_under_a_twentieth_to_a_round(deployed):
    rotated, plain = (deployed(Setup(model)).round(SHORT).seconds for model in ("PARO", "PARO-unrotated"))
    assert 1 < (rotated / plain).favourable < 1.05 and 1 < (rotated / plain).unfavourable < 1.05


def test_two_cards_halve_the_bytes_and_exchange_16_bits_a_value_twice_a_layer(deployed):
    one, two = (deployed(Setup(QUICK, cards=cards)) for cards in (1, 2))
    verify = two.round(SHORT).target
    assert total(verify, "read") < 0.53 * total(one.round(SHORT).target, "read")
    assert sum(cost.bytes.bus > 0 for _, cost in verify) == 2 * 64 + 1  # and one of logits
    assert 0.95 < total(two.prefill(0, 1024).target, "bus") / (2 * 64 * 1024 * 5120 * 2) < 1.05


@pytest.mark.full
def test_the_longest_contexts(folder):
    [table] = details.TOPICS["memory"](folder)
    _, paired, fine = (row["context"] for row in table.rows)
    assert paired == 262_144 and fine >= 200_000


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.full)], ids=["one set-up", "as it is"])
def quickly(request, deployed, monkeypatch):
    for module in (summary, details) if request.param else ():
        monkeypatch.setattr(module, "Deployment", lambda *_: deployed(Setup(QUICK)))


def test_the_command_prints_one_screen_with_each_targets_verdict(quickly, capfd):
    assert execute(["bench", "--project"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80 and lines[0].startswith("Projected, not measured")
    assert execute(["bench", "--project", "--json"]) == 0
    figures = json.loads(capfd.readouterr().out)["figures"]
    assert sum(each["target"] is not None for each in figures) == 13
    for each, line in zip(figures, lines[3:], strict=False):
        assert 0 < each["low"] <= each["middle"] <= each["high"] and line.startswith(each["name"])
        assert line.endswith("met") == (each["met"] is True) and line.endswith("MISSED") == (each["met"] is False)


@pytest.mark.parametrize(("unit", "target", "met"), [("ms", 3, True), ("ms", 2.9, False), ("tok/s", 3.1, False)])
def test_a_target_is_judged_at_the_middle(unit, target, met):
    assert summary.figure("", unit, Range(2, 4), target).met is met


def test_a_profile_adds_up_to_its_round(quickly, capfd):
    assert execute(["bench", "--project", "--details", "round", "--json"]) == 0
    *parts, whole = json.loads(capfd.readouterr().out)["tables"][0]["rows"]
    assert sum(each["ms"]["favourable"] for each in parts) == pytest.approx(whole["ms"]["favourable"])
    assert execute(["bench", "--project", "--details", "round"]) == 0
    kernel, bound = capfd.readouterr().out.splitlines()[2].split()[:2]
    assert kernel.startswith("gemv") and bound == "memory"


@pytest.mark.full
@pytest.mark.parametrize("topic", ["files", "batches", "follow-ups"])
def test_more_context_requests_or_tokens_cost_more(deployed, folder, monkeypatch, topic):
    monkeypatch.setattr(details, "Deployment", lambda _, setup: deployed(replace(setup, model=QUICK)))
    [table] = details.TOPICS[topic](folder)
    for row in table.rows:
        times = [value.middle for value in row.values() if isinstance(value, Range)]
        assert len(times) >= 3 and times == sorted(set(times)), row


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "--project"),
        (["--project", "model"], "--project"),
        (["--project", "-c", "9"], "--project"),
        (["--project", "--quick"], "--project"),
        (["model", "--details", "round"], "--project"),
        (["--project", "--details", "all"], "two-cards"),
    ],
)
def test_bench_takes_a_model_or_projects(arguments, named, capfd):
    assert execute(["bench", *arguments]) != 0
    assert named in capfd.readouterr().err
