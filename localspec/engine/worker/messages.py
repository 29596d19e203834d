"""What crosses the worker's channel.

The parent sends (request id, Load), and once that is answered, (request id, Request | Query | Abort) at any time,
or to the worker of an embedding model, (request id, Embed | Abort). Images come apart, as (key, Keep | Forget).
The worker sends lists of (request id, output), a Pulse each tick, and a Notice at any time.
An exception is a request's last output.

    Load      Progress..., ModelInfo
    Request   Queued, Started, Progress..., Round..., Finished; after Started, Swapped at any point
    Query     TokenizedText
    Embed     Queued, Started, Progress..., Vectors
"""

from collections.abc import Callable
from dataclasses import dataclass

from localspec.engine.embedding.messages import Vectors
from localspec.engine.events import Event, ModelInfo, TokenizedText
from localspec.engine.requests import EngineOptions

Check = Callable[[EngineOptions], None]  # raises to refuse a load


@dataclass(frozen=True)
class Load:
    options: EngineOptions
    check: Check | None
    engine_factory: str
    batch_seconds: float


class Abort:
    """For a request that has been Queued. It still ends with Finished, or Vectors."""


class Keep:
    """The next message is an image's file, not pickled. Later requests and queries name it by this key."""


class Forget:
    """No later one names it."""


class Queued:
    """The request is valid, and its prompt is prepared. It waits in the engine's scheduler."""


@dataclass(frozen=True)
class Pulse:
    progressed: bool  # False shows only that the process is scheduled, and that no thread keeps the GIL


@dataclass(frozen=True)
class Notice:
    """A warning for the user, which is about no request."""

    text: str


Output = Queued | Event | ModelInfo | TokenizedText | Vectors | Exception
