"""The tracer follows every kernel that a model can launch, in each variant, so a new one needs no entry anywhere."""

import pytest
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.checks import self_test
from localspec.backends.gpu.lowering import lower, row_caps
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.cost_model.pricing import price
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_weight
from localspec.program.batch import Batch, Span

VARIANTS = {
    Variants(int8_prefill=int8, **{name: value})
    for int8 in (False, True)
    for name in CHOICES
    for value in CHOICES[name]
} | {Variants(resident_experts=0.5, prefetch_experts=True)}


@pytest.mark.parametrize("kinds", [(Type.Q4_K,), pytest.param(tuple(WEIGHT_TYPES), marks=pytest.mark.full)])
def test_each_kernel_of_the_self_test_has_a_cost(kinds):
    launches = {}
    for case in self_test._cases(self_test.Scope(kinds), random_weight):
        for program in (each for each in case.programs if each.max_rows):
            for rows in {row_caps(program)[0], program.max_rows}:
                for call in (call for variants in VARIANTS for call in lower(program, rows, variants)):
                    key = (call.kernel, case.name if len(kinds) > 1 else "")
                    launches.setdefault(key, (call, program.limits, min(rows, program.limits.span_rows)))
    assert {kernel for kernel, _ in launches} == self_test.kernels_of(self_test.FAMILIES)
    for call, limits, rows in launches.values():
        [(_, cost)] = price([call], limits, Batch(Span(0, rows)))
        assert 2e-6 < cost.seconds.favourable < cost.seconds.unfavourable < 0.01, call.kernel
