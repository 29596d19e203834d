import json

from localspec.bench.server.soak import Soak


def test_the_follow_up_and_the_overhead_are_measured(localspec, synthetic_model):
    def measured(only, *options):
        status, out, errors = localspec(
            "bench-server", synthetic_model, "-c", 4096, "-t", 1, "--json", "--only", only, *options
        )
        assert status == 0, errors
        return json.loads(out)[only]

    follow_up = measured("follow-up", "--history=2000")
    assert 2000 <= follow_up["history_tokens"] <= follow_up["least_cached_tokens"] + 5 < 3000
    assert follow_up["outside_ms"] > 0
    overhead = measured("overhead", "--pairs=1")
    assert overhead["cost"] == 1 - overhead["server_per_second"] / overhead["run_per_second"]


def test_a_soak_counts_what_should_not_happen():
    def faults(left=0, **outcomes):
        return Soak({name.replace("_", " "): count for name, count in outcomes.items()}, 10, left, (), (), ()).faults

    assert faults(answered=900, hung_up=90, failed_with_its_worker=10) == 0
    assert (faults(stuck=2), faults(cut_short=1), faults(failed_with_its_worker=11), faults(left=1)) == (2, 1, 1, 1)
