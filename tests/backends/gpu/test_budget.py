"""The budget report. Its figures are counts, so its targets are tests."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.lowering import calls_for
from localspec.backends.gpu.lowering.dispatch import Arithmetic
from localspec.cli.main import execute
from localspec.cost_model import budget as report
from localspec.cost_model import two_cards
from localspec.cost_model.costs import Cost, cost_of
from localspec.cost_model.machine_code import marked_loop
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_weight
from localspec.program import ops
from localspec.program.operands import Matrix, Tensor
from localspec.program.step_buffers import Span


@pytest.fixture(scope="module")
def budget():
    return report.project()


@pytest.fixture(params=range(len(report.MODELS)), ids=report.MODELS)
def model(budget, request):
    return budget.models[request.param]


def test_a_verify_pass_has_few_launches_and_reads_little_but_its_weights(model):
    assert 5 * 64 < model.launches <= 420
    assert 13e9 < model.weight_bytes < model.read_bytes <= 1.05 * model.weight_bytes


def test_every_inner_loop_leaves_three_tenths_of_its_time_spare(budget):
    assert sorted(name for loop in budget.inner_loops for name in loop.types) == sorted(t.name for t in WEIGHT_TYPES)
    for loop in budget.inner_loops:
        assert 16 * 16 < loop.cycles <= 0.7 * loop.packed_bytes * 128 * 2.5 / 620, loop
        assert loop.rare_cycles > 16  # of rescaling the sums


# A known miss: their MTP block's keys and values are in Q8_0, 11 MB in 32 panels, which give a SIMD 2 waves.
THIN = ("UD-Q4_K_XL", "UD-Q4_K_M")


def test_each_large_launch_gives_every_simd_four_waves(model, request):
    request.applymarker(pytest.mark.xfail(model.name in THIN, reason="MTP's keys and values", strict=True))
    large = {each.kernel: each.waves for each in model.kernels if each.large}
    assert {"gemv", "gemm_f16", "gemm_int8", "quantize_weights", "attend", "delta_rule"} <= set(large)
    assert min(large.values()) >= 4


def test_a_round_counts_every_part(model):
    rounds = {(each.context, each.cache_type, each.drafter, each.drafts): each for each in model.rounds}
    for each in model.rounds:
        assert each.parts_ms["matmul"] > 1000 * model.weight_bytes / 620e9
        assert all(ms > 0 for part, ms in each.parts_ms.items() if each.drafts or part != "drafter")
    short, long, quantized = (
        rounds[context, cache, "dflash2", 7].parts_ms["attention"]
        for context, cache in ((1024, "f16"), (131072, "f16"), (131072, "q8_0"))
    )
    assert long - short == pytest.approx(16 * 4 * 256 * 2 * 2 * (131072 - 1024) / 620e6, rel=0.01)
    assert long * 17 / 32 < quantized < long
    assert rounds[1024, "f16", "mtp", 7].parts_ms["drafter"] > 2 * rounds[1024, "f16", "mtp", 3].parts_ms["drafter"]


def test_prefill_stays_under_the_rate_of_the_matrix_instruction(model):
    weights_a_second = 128 * 2.5e9 * 16**3 / 8
    assert 0.5 < model.most_int8_prefill_per_second / (weights_a_second / 23.8e9) < 1
    assert 0.5 < model.most_prefill_per_second / (weights_a_second / 2 / 23.8e9) < 1


def test_rounds_and_prefill_are_within_their_targets(budget):
    missed = {target.name: target.value for target in budget.targets if not target.met}
    assert len(budget.targets) == 19
    # Prefill meets its target only in 8 bits, which is not the default.
    assert all(missed.pop(f"{model.name}, prefill: tok/s") > 2200 for model in budget.models)
    assert all(model.most_int8_prefill_per_second >= report.LEAST_PREFILL_PER_SECOND for model in budget.models)
    assert missed == {f"{name}, the thinnest large launch: waves a SIMD": 2 for name in THIN}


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


def test_the_command_shows_each_target(budget, monkeypatch, capfd):
    missed = report.at_least("Something", 3, 4)
    monkeypatch.setattr(report, "project", lambda: report.Budget(1, [*budget.targets, missed], [], budget.models))
    pair = two_cards.PairBudget([], [two_cards.PairRound(1024, "mtp", 3, 138, 18_000_000, 19.0, 21.25, 24.0)])
    monkeypatch.setattr(two_cards, "project_two_cards", lambda: pair)
    assert execute(["bench", "--project"]) == 0
    text = capfd.readouterr().out
    missed = len(THIN) + len(report.MODELS)
    assert (text.count(" met "), text.count(" MISSED ")) == (len(budget.targets) - missed, 1 + missed)
    assert text.startswith("These are projections") and "21.25" in text.splitlines()[-1]
    assert execute(["bench", "--project", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["models"][0]["launches"] == budget.models[0].launches


@pytest.mark.parametrize("arguments", [[], ["--project", "model"], ["--project", "-c", "9"], ["--project", "--quick"]])
def test_bench_takes_a_model_or_projects(arguments, capfd):
    assert execute(["bench", *arguments]) != 0
    assert "--project" in capfd.readouterr().err
