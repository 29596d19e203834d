"""Where the workspaces of a launch list lie."""

from itertools import pairwise

import pytest

from localspec.backends.gpu.calls import Workspace, constant
from localspec.backends.gpu.checks.cases.selection import every_case
from localspec.backends.gpu.layout import WORKSPACES, Layout
from localspec.backends.gpu.lowering import calls_for
from localspec.backends.gpu.variants import Variants
from localspec.gguf.random_blocks import random_weight
from localspec.program.operands import MAX_STEP_ROWS
from localspec.program.planner import aligned


def workspaces_in(value):
    if isinstance(value, dict):
        return {workspace for each in value.values() for workspace in workspaces_in(each)}
    return {value} if isinstance(value, Workspace) else set()


@pytest.mark.parametrize("int8", [False, True])
def test_workspaces_that_are_in_use_together_lie_apart_and_all_share_the_room_of_one_op(monkeypatch, int8):
    of_each_op = []  # for each of its launches, the workspaces that it names

    def noting(*arguments):
        calls = list(calls_for(*arguments))
        of_each_op.append([workspaces_in(call.arguments) for call in calls])
        return calls

    monkeypatch.setattr("localspec.backends.gpu.lowering.calls_for", noting)
    programs = [program for case in every_case(random_weight) for program in case.programs]
    layout = Layout(programs, Variants(int8_prefill=int8))
    offsets, room = layout.workspaces, layout.scratch.sizes[WORKSPACES]
    assert room <= max(sum(aligned(each.size_bytes) for each in set().union(*uses)) for uses in of_each_op)
    assert all(offsets[each] + each.size_bytes <= room for each in offsets)
    in_use = [set().union(*uses[: i + 1]) & set().union(*uses[i:]) for uses in of_each_op for i in range(len(uses))]
    assert set().union(*in_use) == offsets.keys()
    for together in in_use:
        for first, second in pairwise(sorted(together, key=offsets.get)):
            assert offsets[first] + first.size_bytes <= offsets[second], (first, second)


def test_a_step_has_no_more_rows_than_the_gemv_takes_at_once():
    assert constant("GEMV_ROWS") >= MAX_STEP_ROWS
