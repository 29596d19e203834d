"""The figures at /metrics."""

from collections import Counter as Tally
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from localspec.engine.events import Round, Timings

_TIMINGS = {
    "prompt_n": ("prompt_tokens", "Prompt tokens evaluated.", 1),
    "cache_n": ("cached_tokens", "Prompt tokens taken from the cache.", 1),
    "prompt_ms": ("prompt_seconds", "Time spent on prompts.", 1000),
    "predicted_n": ("predicted_tokens", "Tokens generated.", 1),
    "predicted_ms": ("predicted_seconds", "Time spent generating.", 1000),
    "rounds": ("rounds", "Passes of the target while generating.", 1),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Queued requests, by how they ended.", "outcome")
        self.loads = self._counter("loads", "Times that a model was loaded.")
        self._timings = {field: self._counter(name, about) for field, (name, about, _) in _TIMINGS.items()}
        self._drafted = self._counter("draft_tokens", "Tokens drafted.", "drafter", "position")
        self._accepted = self._counter("draft_tokens_accepted", "Drafted tokens kept.", "drafter", "position")
        self.waiting = self._gauge("requests_waiting", "Requests in the queue.")
        self.running = self._gauge("requests_running", "1 while a request is being served.")
        self.loaded = self._gauge("model_loaded", "1 while a worker holds a model.")

    def add_reply(self, rounds: Sequence[Round], timings: Timings) -> None:
        for field, counter in self._timings.items():
            counter.inc(getattr(timings, field) / _TIMINGS[field][2])
        for (drafter, drafted, accepted), count in Tally((r.drafter, r.drafted, r.accepted) for r in rounds).items():
            for position in range(1, drafted + 1):
                self._drafted.labels(drafter, position).inc(count)
                self._accepted.labels(drafter, position).inc(count if position <= accepted else 0)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, namespace="localspec", registry=self.registry)

    def _gauge(self, name: str, about: str) -> Gauge:
        return Gauge(name, about, namespace="localspec", registry=self.registry)
