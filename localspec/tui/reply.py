"""One reply, as the engine's thread builds it and the screen reads it."""

import threading
from dataclasses import dataclass, replace

from localspec.engine.events import Finished, Round


@dataclass(frozen=True)
class Tally:
    """What a reply amounts to so far."""

    text: str = ""
    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    drafter: str | None = None  # of the latest round that had a draft
    finished: Finished | None = None


class Reply:
    """The tally is replaced whole and never changed, so the screen can read it without a lock."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.stop = threading.Event()

    def add(self, event: Round | Finished) -> None:
        old = self.tally
        if isinstance(event, Finished):
            timings = event.timings
            self.tally = replace(
                old,
                text=event.text,
                tokens=timings.predicted_n,
                rounds=timings.rounds,
                seconds=timings.predicted_ms / 1000,
                drafted=timings.draft_n,
                accepted=timings.draft_n_accepted,
                finished=event,
            )
        else:
            self.tally = Tally(
                text=old.text + event.text,
                tokens=old.tokens + len(event.ids),
                rounds=old.rounds + 1,
                seconds=old.seconds + event.seconds,
                drafted=old.drafted + event.drafted,
                accepted=old.accepted + event.accepted,
                drafter=event.drafter or old.drafter,
            )
