"""Ten times the input takes about ten times the work, which is counted in lines of Python and never timed."""

import sys

import pytest

from growth.workloads import WORKLOADS, bench


@pytest.fixture(scope="module")
def shared():
    with bench(600) as made:
        yield made


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("name", WORKLOADS)
def test_work_grows_with_the_input_and_no_faster(shared, name):
    size, workload = WORKLOADS[name]
    small, large = workload(shared, size // 2), workload(shared, 5 * size)
    small()  # what happens once in a process is not counted
    assert lines_run(large) < 12 * lines_run(small)
