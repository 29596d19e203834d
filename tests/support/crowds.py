"""Drives an engine that serves several requests at once."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

from localspec.engine.events import Finished, Round


@dataclass
class Served:
    events: dict = field(default_factory=lambda: defaultdict(list))  # by request
    steps: list = field(default_factory=list)  # the rounds of each step that had any

    def of(self, number, kind):
        return [event for event in self.events[number] if isinstance(event, kind)]

    def finished(self, number):
        last = self.events[number][-1]
        assert isinstance(last, Finished), last
        return last


def serve(engine, requests, arrivals=None, aborts=None):
    """Request i arrives before step arrivals[i], and is aborted once it has had aborts[i] events."""
    served, waiting = Served(), dict(enumerate(arrivals or [0] * len(requests)))
    for step in itertools.count():
        if not (waiting or engine.has_work):
            return served
        for number in [number for number, at in waiting.items() if at <= step]:
            engine.add_request(number, engine.prepare(requests[number]))
            del waiting[number]
        for number, patience in (aborts or {}).items():
            if number not in waiting and len(served.events[number]) >= patience:
                engine.abort(number)
        events = engine.step()
        for number, event in events:
            served.events[number].append(event)
        served.steps += [rounds] if (rounds := [event for _, event in events if isinstance(event, Round)]) else []


def use_clock(monkeypatch, seconds):
    """The scheduler divides the time that `seconds()` tells, so a test is repeatable."""
    clock = SimpleNamespace(perf_counter=seconds, monotonic=seconds)
    for module in ("engine", "output"):
        monkeypatch.setattr(f"localspec.engine.{module}.time", clock)
