"""The servers that several clients are timed against, each started when it is first needed."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.bench import llama_server
from localspec.bench.peer_build import PeerBuild
from localspec.bench.peer_runner import build_of, is_on_cpu, model_arguments
from localspec.bench.server.process import ServerProcess, running_server
from localspec.bench.server.streams import complete_together
from localspec.engine.events import ModelInfo
from localspec.engine.requests import EngineOptions

_MOST_AT_ONCE = 3  # ours, ours with one slot, and llama-server
_WARM_UP_TOKENS = 16

FlagsOf = Callable[[EngineOptions], list[str]]  # spells options as those of `localspec serve`


@dataclass(frozen=True)
class Peer:
    commands: Path
    arguments: Sequence[str] = ()  # the user's own, which come last


class Contenders(AbstractContextManager["Contenders"]):
    """Idle servers take no CPU time, so they stay loaded. On a card, or short of memory, only one runs at a time."""

    def __init__(self, info: ModelInfo, options: EngineOptions, flags_of: FlagsOf, peer: Peer | None) -> None:
        self._info, self._flags_of, self._peer = info, flags_of, peer
        self._options = replace(options, context=info.context, shrink_parallel=False)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._all_fit = is_on_cpu(info) and (_MOST_AT_ONCE + 1) * info.memory_bytes < memory
        self._running = ExitStack()
        self._own: dict[int, ServerProcess] = {}  # by slots
        self._peers: dict[int, llama_server.LlamaServer] = {}

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._own.clear()
        self._peers.clear()
        self._running.close()

    def own(self, slots: int) -> ServerProcess:
        if slots not in self._own:
            self._make_room()
            flags = self._flags_of(replace(self._options, parallel=slots))
            self._own[slots] = self._running.enter_context(running_server([*flags, "--", self._options.model]))
            _warm_up(self._own[slots].port, slots)
        return self._own[slots]

    def peer(self, slots: int) -> llama_server.LlamaServer:
        if slots not in self._peers:
            self._make_room()
            self._peers[slots] = self._running.enter_context(self._peer_process(slots))
            _warm_up(self._peers[slots].port, slots)
        return self._peers[slots]

    def peer_build(self) -> PeerBuild:
        """From a process of its own, so that the wordy log slows no timing."""
        self._make_room()
        with self._peer_process(1, "-lv", "4") as server:
            return build_of(server)

    def _peer_process(self, slots: int, *extra: str) -> AbstractContextManager[llama_server.LlamaServer]:
        assert self._peer
        # With a prompt cache it would spend time on saving states that no request here may use.
        sizes = "-c", str(self._info.context), "-np", str(slots), "--cache-ram", "0", "--no-webui"
        arguments = [*model_arguments(self._info, self._options), *sizes, *extra, *self._peer.arguments]
        return llama_server.running_server(self._peer.commands / "llama-server", arguments)

    def _make_room(self) -> None:
        if not self._all_fit:
            self.stop()


def _warm_up(port: int, slots: int) -> None:
    """Touches the weights and every slot."""
    body = {"max_tokens": _WARM_UP_TOKENS, "temperature": 0}
    complete_together(port, [body | {"prompt": f"{number}, {number + 1},"} for number in range(slots)])
