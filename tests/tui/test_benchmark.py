from localspec.tui.benchmark import time_chat


def test_the_benchmark_sees_every_effect_through_a_real_terminal():
    assert all(times and min(times) >= 0 for times in time_chat(80, 24, 1).values())
