import pytest

from localspec.tui.benchmark import time_chat


@pytest.mark.parametrize("case", ["table", "paste", "export"])
def test_the_benchmark_sees_every_effect_through_a_real_terminal(case):
    assert all(times and min(times) >= 0 for times in time_chat(case, 80, 24, 0.5).values())
