"""The CPU's choice of how to read its weights."""

import numpy as np
import pytest
from support.devices import BUILD, build_marks, library_for
from support.passes import ModelRunner, loaded, same_bits
from support.tiny_models import make_gguf

from localspec.backends.cpu import device, reading
from localspec.backends.cpu.device import CpuDevice
from localspec.backends.gpu.checks.cases import ops


@pytest.mark.parametrize("name", [pytest.param(name, marks=build_marks(name)) for name in BUILD["INSTRUCTION_SETS"]])
def test_every_way_gives_the_same_bits(name):
    library, results = library_for(name), []
    rows = loaded(CpuDevice(library, 2), ops.fused_matmuls())
    for way in reading.READINGS:
        library.calls.ls_set_readings(way, way)
        results += [rows.in_passes_of(size).copy() for size in (1, 66)]
    assert all(same_bits(each, results[0]) for each in results)


@pytest.mark.parametrize("quickest", reading.READINGS)
def test_the_quickest_way_wins_despite_a_stall(quickest):
    stalls = iter([100])

    def seconds(step, way):
        return step * (1 + next(stalls, 0) if way == quickest else 1.1)

    assert reading.fastest_reading(reading.READINGS, [1, 5, 1, 5], seconds) == quickest


def test_the_trial_runs_only_for_a_large_model_and_leaves_no_trace(tmp_path, monkeypatch):
    path, tokens, trials = make_gguf(tmp_path, "qwen35", "Q8_0"), np.arange(3, 9), []
    choose = reading.fastest_reading
    monkeypatch.setattr(device, "fastest_reading", lambda ways, *rest: trials.append(ways) or choose(ways, *rest))
    expected = ModelRunner(path, "cpu").logits(tokens)
    assert not trials
    monkeypatch.setattr(reading, "TRIAL_BYTES", 100_000)
    assert same_bits(ModelRunner(path, "cpu").logits(tokens), expected)
    assert trials == [reading.READINGS, reading.PREFETCHING]
    assert all(way.prefetch_bytes for way in trials[1])  # several rows always prefetch
