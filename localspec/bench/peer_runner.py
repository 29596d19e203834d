"""Timings of llama.cpp, on the files and threads that the engine uses."""

import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from localspec.bench.figures import Decoded
from localspec.bench.llama_server import LlamaServer, ServerStartError, cause_in, clean_environment, running_server
from localspec.bench.peer_build import PeerBuild, assess_build, machine_flags
from localspec.bench.plan import DECODE_TOKENS, DEEP_RUNS, PASS_ROWS, PLAIN
from localspec.bench.results import Deep
from localspec.engine.events import ModelInfo
from localspec.engine.requests import EngineOptions, Sampling
from localspec.engine.sampling import given_settings
from localspec.errors import LocalspecError, malformed_as

_DRAFT_ROOM = 128  # context beyond the reply, for llama.cpp's longest draft
_OTHER_FORM = "This llama.cpp reports in a form that localspec does not know. Use a current build of the original."
_DRAFTER_KINDS = {"draft-simple": "model", "draft-mtp": "mtp", "draft-dflash": "dflash"}


@dataclass(frozen=True)
class PeerSetting:
    arguments: str
    in_quick_run: bool = False
    needs_temperature: bool = False  # at temperature 0 it equals another setting

    @property
    def drafter(self) -> str | None:
        """The kind of draft model that it needs, if any."""
        return next((kind for mode, kind in _DRAFTER_KINDS.items() if mode in self.arguments), None)


def _short_ngrams(mode: str) -> str:
    # The default sizes, 12 and 48, are meant for long files and hardly ever fire in a short reply.
    return f"--spec-{mode}-size-n 3 --spec-{mode}-size-m 7"


_PROBABILISTIC = "--spec-draft-sampling probabilistic"
_CONFIDENT = "--spec-draft-n-max 7 --spec-draft-p-min 0.75"
SETTINGS = {
    "draft-simple": PeerSetting("--spec-type draft-simple", in_quick_run=True),
    "draft-simple probabilistic": PeerSetting(
        f"--spec-type draft-simple {_PROBABILISTIC}", in_quick_run=True, needs_temperature=True
    ),
    "draft-simple n-max 7 p-min 0.75": PeerSetting(f"--spec-type draft-simple {_CONFIDENT}"),
    "draft-mtp": PeerSetting("--spec-type draft-mtp", in_quick_run=True),
    "draft-mtp n-max 7 p-min 0.75": PeerSetting(f"--spec-type draft-mtp {_CONFIDENT}"),
    "draft-dflash": PeerSetting("--spec-type draft-dflash", in_quick_run=True),
    "draft-dflash n-max 7": PeerSetting("--spec-type draft-dflash --spec-draft-n-max 7"),
    "ngram-simple + draft-simple": PeerSetting(
        f"--spec-type ngram-simple,draft-simple {_short_ngrams('ngram-simple')}"
    ),
    "ngram-simple": PeerSetting(f"--spec-type ngram-simple {_short_ngrams('ngram-simple')}", in_quick_run=True),
    "ngram-map-k": PeerSetting(f"--spec-type ngram-map-k {_short_ngrams('ngram-map-k')}"),
    "ngram-map-k4v": PeerSetting(f"--spec-type ngram-map-k4v {_short_ngrams('ngram-map-k4v')}"),
    "ngram-mod": PeerSetting("--spec-type ngram-mod"),
    "ngram-cache": PeerSetting("--spec-type ngram-cache"),
}


def find_commands(folder: Path) -> Path:
    """The folder that holds llama-bench and llama-server: the one given, or the usual one below it."""
    for place in (folder, folder / "bin", folder / "build/bin"):
        if all(os.access(place / name, os.X_OK) for name in ("llama-bench", "llama-server")):
            return place.absolute()
    raise LocalspecError(f"{folder} has no llama-bench and llama-server. Give --against the folder that holds them.")


def is_on_cpu(info: ModelInfo) -> bool:
    return not info.device.startswith(("hip", "cuda"))


def model_arguments(info: ModelInfo, options: EngineOptions) -> list[str]:
    """llama.cpp's options for the file, threads, cache types and kind of device that the engine has."""
    arguments = ["-m", str(info.path), "-t", str(info.threads)]
    return arguments + ["-ctk", options.cache_type_k, "-ctv", options.cache_type_v] + ["-dev", "none"] * is_on_cpu(info)


@malformed_as(_OTHER_FORM)
def build_of(server: LlamaServer) -> PeerBuild:
    """It must run with `-lv 4`, since only a wordy log names the instruction sets."""
    return assess_build(server.ask("/props").get("build_info", "unknown"), server.log(), machine_flags())


class PeerRunner:
    """Each measurement has a process to itself. So llama.cpp takes no CPU time during localspec's turn, and its n-gram
    tables, which outlive a request, never hold an earlier reply to the same prompt.
    """

    name = "llama.cpp"

    def __init__(self, commands: Path, info: ModelInfo, options: EngineOptions) -> None:
        self._commands = commands
        self._target, self._drafters = info.path, dict(info.drafter_files)
        self._model, self._on_cpu = model_arguments(info, options), is_on_cpu(info)
        self._values_are_floats = options.cache_type_v.lower() in ("f16", "f32")  # others need flash attention
        self.settings = {
            name: setting for name, setting in SETTINGS.items() if setting.drafter in (None, *self._drafters)
        }
        self.model_type = ""  # as llama.cpp names it, once llama-bench has run

    def build(self) -> PeerBuild:
        with self._server(PLAIN, _DRAFT_ROOM, "-lv", "4") as server:
            return build_of(server)

    def refusal(self, setting: str) -> str | None:
        """Why llama-server will not start with a setting, if it will not."""
        try:
            with self._server(setting, _DRAFT_ROOM):
                return None
        except ServerStartError as error:
            return str(error)

    @malformed_as(_OTHER_FORM)
    def prefill_per_second(self, tokens: int) -> float:
        return float(self._bench("-p", str(tokens), "-n", "0", "-r", "1")[0]["avg_ts"])

    @malformed_as(_OTHER_FORM)
    def decode_per_second(self) -> float:
        return float(self._bench("-p", "0", "-n", str(DECODE_TOKENS), "-r", "1")[0]["avg_ts"])

    @malformed_as(_OTHER_FORM)
    def at_depth(self, depth: int, prefill_tokens: int) -> Deep:
        sizes = "-p", str(prefill_tokens), "-n", str(DECODE_TOKENS), "-d", str(depth)
        # On a CPU, its default of flash attention can make decoding at depth three times slower.
        flashes = ("1", "0") if self._values_are_floats else ("1",)
        runs = [self._bench(*sizes, "-r", str(DEEP_RUNS), "-fa", flash) for flash in flashes]
        return Deep(depth, *(max(median(test["samples_ts"]) for test in tests) for tests in zip(*runs, strict=True)))

    @malformed_as(_OTHER_FORM)
    def pass_seconds(self) -> dict[int, float]:
        tests = self._bench("-p", ",".join(map(str, PASS_ROWS)), "-n", "0", "-r", "3")
        return {test["n_prompt"]: test["avg_ns"] / 1e9 for test in tests}

    @malformed_as(_OTHER_FORM)
    def reply(self, setting: str, prompt: Sequence[int], sampling: Sampling, tokens: int) -> Decoded:
        body = given_settings(sampling) | {"prompt": list(prompt), "n_predict": tokens}
        with self._server(setting, len(prompt) + tokens + _DRAFT_ROOM) as server:
            timings = server.ask("/completion", body)["timings"]
        # llama-server's first token comes from the prefill, before the clock of predicted_ms starts.
        timed, accepted = timings["predicted_n"] - 1, timings.get("draft_n_accepted", 0)
        rounds = max(timed - accepted, 1)
        return Decoded(timed, timings["predicted_ms"] / 1000, rounds, timings.get("draft_n", 0), accepted)

    def _server(self, setting: str, context: int, *extra: str) -> AbstractContextManager[LlamaServer]:
        arguments = [*self._model, "-c", str(context), "-np", "1", "--no-webui", *extra]
        if setting != PLAIN:
            arguments += self.settings[setting].arguments.split()
            if (kind := self.settings[setting].drafter) and self._drafters[kind] != self._target:
                arguments += ["-md", str(self._drafters[kind]), *(["-devd", "none"] if self._on_cpu else [])]
        return running_server(self._commands / "llama-server", arguments)

    def _bench(self, *arguments: str) -> list[dict[str, Any]]:
        command = [str(self._commands / "llama-bench"), *self._model, *arguments, "-o", "json"]
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=clean_environment()
        )
        if result.returncode:
            raise LocalspecError(f"llama-bench failed: {cause_in(result.stderr)}")
        tests: list[dict[str, Any]] = json.loads(result.stdout)
        self.model_type = tests[0]["model_type"]
        return tests
