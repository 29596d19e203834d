"""Calls functions in a child process, since a card's fault or hang ends the process that meets it."""

import pickle
import signal
from collections.abc import Callable
from typing import NoReturn, ParamSpec, Self, TypeVar

from localspec.backends.gpu.runtime import deadlines
from localspec.backends.liveness import note_progress
from localspec.errors import LocalspecError
from localspec.process import Channel, ChildDiedError, ChildProcess

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TIMEOUTS_A_CALL = 10  # the child's own deadlines come first, and say more


class ChildEndedError(LocalspecError):
    """It crashed or hung."""


class Isolated:
    """One child answers call after call, so it can keep a card open. After any error the next call gets a new child."""

    def __init__(self) -> None:
        self._child: ChildProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._child is not None

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # It stays in this process's group, so that it ends with a worker that crashes.
        self._child = self._child or ChildProcess(f"{__name__}:serve", own_session=False)
        seconds = max(60, round(_TIMEOUTS_A_CALL * deadlines.timeout_seconds()))
        message = pickle.dumps((function, args, kwargs))
        try:
            # The wait has a deadline of its own, so the watchdog may count it as progress.
            answer: Result | LocalspecError = pickle.loads(self._child.call(message, seconds, note_progress))
        except TimeoutError:
            answer = ChildEndedError(f"it was stopped after {seconds} s")
        except ChildDiedError as death:
            answer = _explain(death)
        if isinstance(answer, LocalspecError):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.stop()


def _explain(death: ChildDiedError) -> LocalspecError:
    if death.status in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT):
        return LocalspecError("The process that tests the card was killed, perhaps for lack of memory.")
    cause = " ".join(death.output[-2 if death.signal_name else -1 :])  # the runtime prints a line before an abort
    cause = cause.replace("localspec: ", "").removesuffix(f". {deadlines.REPORT_CURE}")
    return ChildEndedError(f"it crashed ({death.signal_name}): {cause}" if death.signal_name else cause)


def serve(channel: Channel) -> NoReturn:
    while True:
        function, args, kwargs = channel.receive()
        try:
            channel.send(function(*args, **kwargs))
        except LocalspecError as error:
            channel.send(error)
