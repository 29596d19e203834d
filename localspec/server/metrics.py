"""The figures at /metrics."""

from collections import Counter as Tally
from collections.abc import Iterable
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from localspec.engine.events import Progress, Round, Started, Swapped
from localspec.engine.worker.messages import Queued
from localspec.server.tickets import Job, Reply, State


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Queued requests, by how they ended.", "outcome")
        self.loads = self._counter("loads", "Times that a model was loaded.")
        self.loaded = self._gauge("model_loaded", "1 while a worker holds a model.")
        self.slots = self._gauge("slots", "Requests that can be decoded together.")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens evaluated.")
        self._cached_tokens = self._counter("cached_tokens", "Prompt tokens taken from the cache.")
        self._predicted_tokens = self._counter("predicted_tokens", "Tokens generated.")
        self._rounds = self._counter("rounds", "Rounds, summed over the requests that shared a pass.")
        self._preemptions = self._counter("preemptions", "Times that a request was swapped out of the KV cache.")
        self._drafted = self._counter("draft_tokens", "Tokens drafted.", "drafter", "position")
        self._accepted = self._counter("draft_tokens_accepted", "Drafted tokens kept.", "drafter", "position")
        self._expert_hits = self._counter("expert_cache_hits", "Experts that verify passes found in VRAM.")
        self._expert_misses = self._counter("expert_cache_misses", "Experts that they fetched from the host's memory.")
        self._prompt_seconds = self._counter("prompt_seconds", "Wall time with any request in prefill.")
        self._predicted_seconds = self._counter("predicted_seconds", "Wall time with any request decoding.")
        self._request_seconds = self._counter("request_seconds", "Time in each state, summed over requests.", "state")
        self._waiting = self._gauge("requests_waiting", "Requests that have not started.")
        self._running = self._gauge("requests_running", "Requests in prefill or decoding.")
        self._swapped = self._gauge("requests_swapped", "Requests that are paused until the KV cache has room.")
        self._states: Tally[State] = Tally()
        self._states_since = monotonic()

    def render(self) -> bytes:
        self._count_time()
        return generate_latest(self._registry)

    def set_states(self, states: Iterable[State]) -> None:
        """Of all requests, whenever one's has changed."""
        self._count_time()
        self._states = Tally(states)
        self._waiting.set(self._states["waiting"])
        self._running.set(self._states["prefill"] + self._states["decode"])
        self._swapped.set(self._states["swapped"])

    def follow(self, job: Job, event: Queued | Started | Progress | Swapped | Round) -> None:
        """Passes the event to the job. Tokens count as they come, so that rates are right during long replies too."""
        evaluated = job.evaluated
        job.follow(event)
        if job.evaluated > evaluated:
            self._prompt_tokens.inc(job.evaluated - evaluated)
        match event:
            case Started():
                self._cached_tokens.inc(event.cache_n)
            case Swapped(out=True):
                self._preemptions.inc()
            case Round():
                self._rounds.inc()
                self._predicted_tokens.inc(len(event.ids))
                self._expert_hits.inc(event.expert_hits)
                self._expert_misses.inc(event.expert_misses)

    def add_drafts(self, reply: Reply) -> None:
        for (drafter, drafted, accepted), count in Tally(
            (r.drafter, r.drafted, r.accepted) for r in reply.rounds
        ).items():
            for position in range(1, drafted + 1):
                self._drafted.labels(drafter, position).inc(count)
                self._accepted.labels(drafter, position).inc(count if position <= accepted else 0)

    def _count_time(self) -> None:
        since, self._states_since = self._states_since, monotonic()
        seconds = self._states_since - since
        self._prompt_seconds.inc(seconds * bool(self._states["prefill"]))
        self._predicted_seconds.inc(seconds * bool(self._states["decode"]))
        for state, count in self._states.items():
            self._request_seconds.labels(state).inc(seconds * count)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, namespace="localspec", registry=self._registry)

    def _gauge(self, name: str, about: str) -> Gauge:
        return Gauge(name, about, namespace="localspec", registry=self._registry)
