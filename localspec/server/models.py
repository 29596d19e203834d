"""Which model the server holds, and which others it may switch to."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from localspec.engine.events import ModelInfo, Progress
from localspec.engine.requests import EngineOptions
from localspec.engine.worker.client import EngineWorker
from localspec.engine.worker.messages import Check
from localspec.errors import LocalspecError
from localspec.hub.catalogue import Entry, load_catalogue, packaged_catalogue
from localspec.hub.installed import file_on_disk, is_installed
from localspec.hub.resolve import look_up
from localspec.hub.side_files import is_drafter, model_words
from localspec.server.errors import ApiError
from localspec.server.metrics import Metrics

_BATCH_SECONDS = 0.04
_MOST_UNKNOWN_NAMES = 64

log = logging.getLogger(__name__)


class Models:
    """A model is known by its key: the name that loads it. Only the dispatcher's task loads and unloads."""

    def __init__(
        self,
        options: EngineOptions,
        metrics: Metrics,
        progress: Callable[[Progress], None],
        check: Check | None = None,
        aliases: Sequence[str] = (),
    ) -> None:
        """`aliases` name the server's own model, which goes by the first."""
        self._aliases = aliases
        self.renamed: set[str] = set()  # the name that it would go by otherwise
        self._default, self._metrics, self._progress, self._check = options, metrics, progress, check
        self.on_hang: Callable[[Exception], None] = lambda _: None
        self.on_load: Callable[[], None] = lambda: None  # after a failed load too
        self.before_load: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self.failure: str | None = None  # why the server's own model did not load, until some model does
        self._others = replace(options.for_another_model(), fetch_drafters=False)
        self.known: dict[str, ModelInfo] = {}  # those that were loaded at some time
        self._unknown_names: set[str] = set()
        self.key = options.model  # of the model that is loaded, or else of the server's own
        self.worker: EngineWorker | None = None
        self.loading = False

    @property
    def current(self) -> ModelInfo | None:
        """What a request that names no model gets. None until the first load is over."""
        return self.known.get(self.key) or self.known.get(self._default.model)

    @property
    def slots(self) -> int:
        return (self.current or self._default).parallel

    @property
    def pid(self) -> int | None:
        return self.worker.pid if self.worker else None

    @property
    def stall(self) -> str | None:
        return self.worker.stall if self.worker else None

    def key_for(self, name: str | None) -> str | None:
        """None for a name that is not known. A client never causes a download, nor names a path."""
        if not name:
            return None
        if name.lower() in map(str.lower, [*self._aliases, *self.renamed]):
            return self._default.model
        key = next((key for key, info in self.known.items() if info.name.lower() == name.lower()), None)
        if self._default.model.lower() in (name.lower(), (key or "").lower()):
            return self._default.model
        if key == self.key:
            return key
        base, _, weight_type = name.partition(":")
        base, weight_type = base.lower(), "" if weight_type == "latest" else weight_type  # as ollama's clients write
        if base not in (catalogue := load_catalogue()).entries:
            if entry := catalogue.aliased(name, patterns=not (installed := is_installed(name))):
                return self.key_for(entry)
            if installed:
                return self._key_of_installed(name)
            self._note_unknown(name)
            return None
        wanted = f"{base}:{weight_type.upper()}" if weight_type else base
        if wanted == self._default.model.lower():
            return self._default.model
        if is_installed(wanted):
            return self._key_of_installed(wanted)
        if not weight_type and base.upper().split("-") == self._own_words():
            return self._default.model  # the same model, from another file
        raise _not_served(base, wanted[:120])

    def aliased(self, name: str) -> str | None:
        """The listed name of the model that has this alias."""
        if name.lower() in map(str.lower, [*self._aliases, *self.renamed]):
            return self.name_of(self._default.model)
        entry = load_catalogue().aliased(name)
        return self.name_of(self._default.model) if entry in self.renamed else entry

    def name_of(self, key: str | None) -> str:
        info = self.known.get(key) if key else self.current
        return info.name if info else key or ""

    def ready_worker(self, key: str | None) -> EngineWorker | None:
        return self.worker if key in (None, self.key) and self.worker and self.worker.ready else None

    async def load(self, key: str | None) -> None:
        key = key or self.key
        options = self._default if key == self._default.model else replace(self._others, model=key)
        if key not in self.known and self.pid:
            await asyncio.to_thread(_require_chat_model, key)
        self.loading = True
        try:
            await self.unload()  # first, as two models seldom fit
            await self.before_load()
            self.key = key
            self.worker = EngineWorker(
                options,
                self._progress,
                batch_seconds=_BATCH_SECONDS,
                check=self._check,
                on_hang=self.on_hang,
                warn=_warn,
            )
            info = await self.worker.load()
            if self._aliases and key == self._default.model:
                self.renamed, info = {info.name} - {self._aliases[0]}, replace(info, name=self._aliases[0])
            self.known[key] = info
            self.failure = None
        except Exception as error:
            await self.unload()
            if key == self._default.model:
                self.failure = str(error)
            raise
        finally:
            self.loading = False
            self.on_load()
        self._metrics.loads.inc()
        drafters = ", ".join(info.drafters) or "none"
        sizes = f"context {info.context}, slots {info.parallel}"
        log.info("Loaded %s on %s: %s, drafters %s", info.name, info.device, sizes, drafters)
        if info.cache_disk_bytes is not None:
            log.info("The prefix cache may take %.1f GB of disk. See: localspec cache", info.cache_disk_bytes / 1e9)
        for warning in info.warnings:
            _warn(warning)

    async def unload(self) -> None:
        worker, self.worker, self.key = self.worker, None, self._default.model
        if worker:
            await asyncio.to_thread(worker.close)

    def _key_of_installed(self, name: str) -> str:
        """Another name for the server's own file must not reload it, unless either name has settings of its own."""
        shown, own = look_up(name)[0], self.known.get(self._default.model)
        if own and (shown == own.name or shown in self.renamed):
            return self._default.model
        with suppress(LocalspecError):  # the server's own file may have gone
            if own and (file := _plain_file(name)) and file == _plain_file(self._default.model):
                return self._default.model
        return shown if is_installed(shown) else name

    def _own_words(self) -> list[str]:
        own = self.known.get(self._default.model)
        return model_words(own.path.name if own else Path(self._default.model).name)

    def _note_unknown(self, name: str) -> None:
        """Once for each name. What does not look like a model's name stays out of the log."""
        shown = name if re.fullmatch(r"(?=.*[\d:-])[\w.:/@-]{1,80}", name, re.ASCII) else "…"
        if shown not in self._unknown_names and len(self._unknown_names) < _MOST_UNKNOWN_NAMES:
            self._unknown_names.add(shown)
            log.warning("Requests for the unknown model %s are answered by whichever model is loaded", shown)


def _warn(warning: str) -> None:
    log.warning("Warning: %s", warning)


def _plain_file(name: str) -> Path | None:
    """Its file, if the user has given that name no settings."""
    shown, entry = look_up(name)
    packaged = packaged_catalogue().entries.get(shown, Entry(entry.source))
    path = file_on_disk(entry.source) if replace(entry, aliases=(), drafts=packaged.drafts) == packaged else None
    return path and path.resolve()


def _require_chat_model(key: str) -> None:
    """From its header, so that naming a model that cannot run does not cost the loaded one its prefix cache."""
    from localspec.engine.loading.sources import open_target  # imports numpy, which most servers never need

    open_target(key, lambda _: None)


def _not_served(base: str, wanted: str) -> ApiError:
    source = load_catalogue().entries[base].source
    if is_drafter(source):
        cause = f"{base} is a drafter, which does not run by itself."
    elif isinstance(source, Path):
        cause = f"{wanted} has no file on this disk. Check its path in models.toml."
    else:
        cause = f"{wanted} is not on this disk. Download it with `localspec pull {wanted}`."
    message = f"{cause} /v1/models lists the models that can be served."
    return ApiError(404, message, "model", "model_not_found", gist=message.replace(wanted, base))
