"""What localspec's timings make the engine do."""

from unittest.mock import Mock, patch

from support.tiny_models import make_gguf

from localspec.bench.own_runner import OwnRunner
from localspec.cache.kv_cache import KVCache
from localspec.engine.engine import Engine
from localspec.engine.requests import EngineOptions


def test_a_hybrids_timed_prefill_stops_for_no_checkpoint_before_its_end(tmp_path):
    options = EngineOptions(str(make_gguf(tmp_path, "qwen35")), threads=1, context=2048)
    spying = patch.object(KVCache, "checkpoint", autospec=True, side_effect=KVCache.checkpoint)
    with Engine(options) as engine, spying as checkpoint:
        runner = OwnRunner(engine, [], Mock())
        runner.prefill_per_second(1024)
    assert (checkpoint.call_count, runner.longest_sequence) == (1, 1026)
