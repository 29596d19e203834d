import statistics

import pytest

from localspec.bench.chat import KEY_LIMIT_MS, LAG_LIMIT_MS, time_chat

SLACK = 20  # the limits are for an idle machine, and tests share theirs
LEAST_COUNTS = {
    "table": {"text's lag": 2, "typing": 1, "Page Up": 1, "Ctrl+O": 1, "stopping": 1},
    "paste": {"the next key": 2, "typing": 4, "Enter": 2},
    "export": {"typing": 1},
}


@pytest.mark.parametrize("case", LEAST_COUNTS)
def test_the_benchmark_sees_every_effect_through_a_real_terminal(case):
    found = time_chat(case, 80, 24, 0.5)
    assert found.keys() == LEAST_COUNTS[case].keys()
    for name, times in found.items():
        limit = LAG_LIMIT_MS if name == "text's lag" else KEY_LIMIT_MS
        assert len(times) >= LEAST_COUNTS[case][name], name
        assert min(times) >= 0 and statistics.median(times) < SLACK * limit, name
