"""Sends the engine's events in batches, as each waking of the parent takes a core from a model on the CPU."""

from collections.abc import Callable
from time import monotonic

from localspec.engine.events import Progress, Round, Started, Swapped
from localspec.engine.worker.messages import Output

Batch = list[tuple[int, Output]]


class Outbox:
    """Holds back only rounds that closely follow another of their request, for about `seconds`.

    While a prompt is prefilled it holds nothing, as the next step may be a long one.
    """

    def __init__(self, send: Callable[[Batch], None], seconds: float) -> None:
        self._send, self._seconds = send, seconds
        self._held: Batch = []
        self._due = 0.0
        self._before_first_round: set[int] = set()

    def add(self, outputs: Batch) -> None:
        """Those of one step, which may be none."""
        urgent = bool(self._before_first_round)
        for request_id, output in outputs:
            urgent |= not isinstance(output, Round)
            if isinstance(output, Started | Progress) or output == Swapped(out=False):
                self._before_first_round.add(request_id)
            else:
                self._before_first_round.discard(request_id)
        self._held += outputs
        if self._held and (urgent or monotonic() >= self._due):
            self._send(self._held)
            self._held, self._due = [], monotonic() + self._seconds
