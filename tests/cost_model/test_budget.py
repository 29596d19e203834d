"""The budget report. Tests guard its counts of bytes and launches, and set no limit on its forecasts of time."""

import json
from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.lowering import calls_for
from localspec.backends.gpu.lowering.dispatch import Arithmetic
from localspec.cli.main import execute
from localspec.cost_model import budget as report
from localspec.cost_model import two_cards
from localspec.cost_model.costs import Cost, cost_of
from localspec.cost_model.costs.matmuls import unit_loop
from localspec.cost_model.costs.model import BYTES_A_SECOND, LATENCY_CYCLES
from localspec.cost_model.machine_code import marked_loop
from localspec.cost_model.synthetic_models import record_programs
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_weight
from localspec.program import ops
from localspec.program.batch import Span
from localspec.program.operands import Matrix, Tensor
from localspec.program.planner import weight_bytes_read


@pytest.fixture(scope="module")
def budget():
    return report.one_card_budget()


@pytest.fixture(params=range(len(report.MODELS)), ids=report.MODELS)
def model(budget, request):
    return budget.models[request.param]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return record_programs(tmp_path_factory.mktemp("models"), "UD-Q4_K_XL", "f16", 132_000)


def test_a_verify_pass_has_no_more_launches_than_at_57d9f7c_and_reads_little_but_its_weights(model):
    assert 5 * 64 < model.launches <= 364
    assert 13e9 < model.weight_bytes < model.read_bytes <= 1.05 * model.weight_bytes


def test_every_inner_loop_of_the_gemv_is_bound_by_memory(budget):
    assert sorted(name for loop in budget.inner_loops for name in loop.types) == sorted(t.name for t in WEIGHT_TYPES)
    for loop in budget.inner_loops:
        assert 16 * 16 < loop.cycles < loop.byte_cycles, loop
        assert loop.rare_cycles > 16  # of rescaling the sums


@pytest.mark.parametrize(("drafter", "drafts", "launches", "gigabytes"), [("mtp", 3, 63, 3), ("dflash2", 7, 94, 2)])
def test_the_drafting_of_a_round_has_few_launches_and_bytes(programs, drafter, drafts, launches, gigabytes):
    costs = [cost for run in report.drafting(programs, drafter, drafts, 1024) for _, cost in report.price(*run)]
    assert len(costs) <= launches and sum(cost.read_bytes for cost in costs) < gigabytes * 1e9


@pytest.fixture(scope="module")
def four_slots(tmp_path_factory):
    return record_programs(tmp_path_factory.mktemp("models"), "UD-Q4_K_XL", "f16", 132_000, parallel=4)


@pytest.mark.parametrize(("drafter", "drafts"), report.DRAFTINGS)
def test_a_lone_request_has_the_same_work_on_four_slots_as_on_one(programs, four_slots, drafter, drafts):
    """But for the workgroups of the idle slots, which exit at once."""
    one, four = ([*chain(*report.price_round(each, drafter, drafts, 1024))] for each in (programs, four_slots))
    assert [(call.kernel, cost) for call, cost in four] == [(call.kernel, cost) for call, cost in one]


@pytest.mark.parametrize("rows", [8, 16])
def test_four_requests_read_the_weights_once_and_add_only_the_launches_that_convert_their_rows(four_slots, rows):
    alone, together = (report.price(four_slots.verify, *[report.verifying(1024, rows)] * count) for count in (1, 4))
    launches = Counter(call.kernel for call, _ in alone)
    matmuls = launches.pop("gemv")
    expected = launches + Counter(gemv_64=matmuls, prepare_gemv_64=matmuls, verify_rows=1)
    assert Counter(call.kernel for call, _ in together) == expected
    assert {call.grid[1] for call, _ in together if call.kernel == "gemv_64"} == {1}


def test_each_sequence_of_a_batch_pays_for_its_own_context_and_state(four_slots):
    def read_bytes(kernel, *spans):
        return sum(cost.read_bytes for call, cost in report.price(four_slots.verify, *spans) if call.kernel == kernel)

    short, long = report.verifying(1024, 16), report.verifying(100_000, 3)
    assert read_bytes("attend", short, long) == read_bytes("attend", short) + read_bytes("attend", long)
    states = 48 * 48 * 128 * 128 * 4
    assert states < read_bytes("delta_rule", short, long) - read_bytes("delta_rule", short) < 1.2 * states


def test_the_batches_are_of_1_2_4_and_8_requests_and_each_costs_more(model):
    for alone in (each for each in model.rounds if (each.context, each.cache_type) == (1024, "f16")):
        batches = [each for each in model.batches if (each.drafter, each.drafts) == (alone.drafter, alone.drafts)]
        assert [each.requests for each in batches] == [1, 2, 4, 8] and batches[0].parts_ms == alone.parts_ms
        assert all(fewer.least_ms < more.least_ms for fewer, more in pairwise(batches))
        assert [each.slowdown for each in batches] == [each.least_ms / alone.least_ms for each in batches]


def test_a_short_follow_up_on_a_long_context_reads_everything_once_and_spreads_attention_over_the_card(programs):
    priced = report.price(programs.prefill, Span(131_072, 8))
    cache_bytes = 16 * 4 * 256 * 2 * 2 * 131_072
    assert sum(cost.read_bytes for _, cost in priced) < 1.05 * (weight_bytes_read(programs.prefill) + cache_bytes)
    assert min(cost.waves for call, cost in priced if call.kernel == "attend") >= 4


def test_each_large_launch_gives_every_simd_four_waves(model, request):
    reason = "the MTP block's K and V are 11 MB of Q8_0 in 32 panels, which give a SIMD 2 waves"
    request.applymarker(pytest.mark.xfail(model.name.startswith("UD-Q4_K"), reason=reason, strict=True))
    assert min(each.waves for each in model.kernels if each.large) >= report.LEAST_WAVES


def test_each_large_launch_of_the_target_gives_every_simd_four_waves(programs):
    priced = report.price(programs.verify, report.verifying(131_072, 8))
    priced += [each for int8 in (False, True) for each in report.price(programs.prefill, Span(1024, 1024), int8=int8)]
    large = [(call.kernel, cost.waves) for call, cost in priced if cost.read_bytes >= report.LARGE_BYTES]
    assert {"gemv", "gemm_f16", "gemm_int8", "quantize_weights", "attend", "delta_rule"} <= set(dict(large))
    assert min(waves for _, waves in large) >= report.LEAST_WAVES


@pytest.mark.parametrize("context", [1024, 65_536, 131_072])
def test_a_short_follow_up_costs_less_than_two_verify_passes(programs, context):
    """Prefill's arithmetic is made for long passes, and must not leave the card idle in a short one."""

    def ms(program, span):
        return 1000 * sum(cost.seconds for _, cost in report.price(program, span))

    verify = ms(programs.verify, report.verifying(context, 8))
    prefill = {rows: ms(programs.prefill, Span(context - rows, rows)) for rows in (8, 32, 64, 128, 256, 1024)}
    print(f"\nAt {context}: verify {verify:.0f} ms, prefill", {rows: round(each) for rows, each in prefill.items()})
    assert verify < prefill[8] < 2 * verify


def test_a_round_counts_every_part(model):
    rounds = {(each.context, each.cache_type, each.drafter, each.drafts): each for each in model.rounds}
    for each in model.rounds:
        assert each.parts_ms["matmul"] > 1000 * model.weight_bytes / BYTES_A_SECOND
        assert all(ms > 0 for part, ms in each.parts_ms.items() if each.drafts or part != "drafter")
    short, long, quantized = (
        rounds[context, cache, "dflash2", 7].parts_ms["attention"]
        for context, cache in ((1024, "f16"), (131072, "f16"), (131072, "q8_0"))
    )
    assert long - short == pytest.approx(1000 * 16 * 4 * 256 * 2 * 2 * (131072 - 1024) / BYTES_A_SECOND, rel=0.01)
    assert long * 17 / 32 < quantized < long
    assert rounds[1024, "f16", "mtp", 7].parts_ms["drafter"] > 2 * rounds[1024, "f16", "mtp", 3].parts_ms["drafter"]


def test_prefill_stays_under_the_rate_of_the_matrix_instruction(model):
    weights_a_second = 128 * 2.5e9 * 16**3 / 8
    assert 0.5 < model.most_int8_prefill_per_second / (weights_a_second / 23.8e9) < 1
    assert 0.5 < model.most_prefill_per_second / (weights_a_second / 2 / 23.8e9) < 1


@pytest.mark.xfail(reason="it is met only in int8, which is not the default", strict=True)
def test_prefill_meets_its_target(model):
    assert model.most_prefill_per_second >= report.LEAST_PREFILL_PER_SECOND


def test_every_target_is_reported_with_its_true_verdict(budget):
    assert len(budget.targets) == 22
    for target in budget.targets:
        assert target.met == (target.value <= target.limit if target.at_most else target.value >= target.limit)


def test_the_cost_of_one_matmul_by_hand():
    matrix = Matrix(random_weight(Type.Q4_0, 33 * 64, 128, np.random.default_rng(0)))
    [call] = calls_for(
        ops.Project(Tensor(128), None, (matrix,), None, False, False, Tensor(33 * 64)), 16, Arithmetic("gemv", 64)
    )
    turn = marked_loop("gemv", "unit", Type.Q4_0).cycles
    # One pair of compute units has two of the 33 panels, each of two units, to share among four SIMDs.
    assert cost_of(call, Span(0, 3)) == Cost(
        matrix.source.size_bytes + 3 * 128 * 4, 3 * 33 * 64 * 4, turn, 33 * 8 / 128
    )
    assert Cost(620_000, 620_000, 2500, 4).seconds == pytest.approx(6.5e-6)
    assert Cost(620_000, 0, 25_000, 4).seconds == pytest.approx(14.5e-6)


def test_the_cost_of_a_batchs_matmul_by_hand():
    matrix = Matrix(random_weight(Type.Q4_0, 64, 1024, np.random.default_rng(0)))
    op = ops.Project(Tensor(1024), None, (matrix,), None, False, False, Tensor(64))
    prepare, multiply = (cost_of(call, Span(0, 16), Span(0, 4)) for call in calls_for(op, 64, Arithmetic("gemv", 64)))
    prepared, turn = 20 * (2 * 1024 + 4 * 16 + 8 * 8), unit_loop("gemv_64", Type.Q4_0, 20).cycles
    assert 2 * 16 * 16 < turn == marked_loop("gemv_64", "unit", Type.Q4_0).cycles - 2 * 16 * 16
    assert (prepare.read_bytes, prepare.written_bytes) == (20 * 1024 * 4, prepared)
    # One pair of compute units shares the 16 units among four SIMDs.
    assert multiply == Cost(matrix.source.size_bytes + prepared, 20 * 64 * 4, 4 * turn, 8 / 128)


def test_a_gemm_of_few_waves_takes_as_long_as_one_wave_with_its_waits():
    matrix = Matrix(random_weight(Type.Q4_0, 64, 640, np.random.default_rng(0)))
    op = ops.Project(Tensor(640), None, (matrix,), None, False, False, Tensor(64))
    _, call = calls_for(op, 16, Arithmetic("gemm_f16", 64))
    assert cost_of(call, Span(0, 3)).cycles == 10 * (marked_loop("gemm_f16", "unit", Type.Q4_0).cycles + LATENCY_CYCLES)


def test_the_command_shows_each_target(budget, monkeypatch, capfd):
    unmet = report.at_least("Something", 3, 4)
    monkeypatch.setattr(
        report, "one_card_budget", lambda: report.Budget(1, [*budget.targets, unmet], [], budget.models)
    )
    pair = two_cards.PairBudget([], [two_cards.PairRound(1024, "mtp", 3, 138, 18_000_000, 19.0, 21.25, 24.0)])
    monkeypatch.setattr(two_cards, "two_card_budget", lambda: pair)
    assert execute(["bench", "--project"]) == 0
    text = capfd.readouterr().out
    missed = sum(not target.met for target in budget.targets)
    assert (text.count(" met "), text.count(" MISSED ")) == (len(budget.targets) - missed, 1 + missed)
    assert text.startswith("These are projections") and "21.25" in text.splitlines()[-1]
    assert execute(["bench", "--project", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["models"][0]["launches"] == budget.models[0].launches


@pytest.mark.parametrize("arguments", [[], ["--project", "model"], ["--project", "-c", "9"], ["--project", "--quick"]])
def test_bench_takes_a_model_or_projects(arguments, capfd):
    assert execute(["bench", *arguments]) != 0
    assert "--project" in capfd.readouterr().err
