"""A model and its drafters, loaded on a device and ready for requests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from localspec.backends.device import Device
from localspec.engine.events import Event, Finished, TokenizedText
from localspec.engine.loading.assembly import assemble
from localspec.engine.loading.devices import open_devices
from localspec.engine.loading.sources import Report, make_policy
from localspec.engine.prompts import Prompter
from localspec.engine.reply import Reply
from localspec.engine.requests import EngineOptions, Query, Request, Sampling
from localspec.engine.sampling import SamplerSetup
from localspec.errors import LocalspecError
from localspec.hub.sampling_defaults import sampling_defaults
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.program.step_buffers import Span
from localspec.speculation.drafter import Drafter
from localspec.speculation.saved_costs import SavedCosts


class Engine:
    """Serves one request at a time. `device` stands in for the one that the options name."""

    def __init__(self, options: EngineOptions, progress: Report | None = None, *, device: Device | None = None) -> None:
        self.policy = make_policy(options)
        self._warnings: list[str] = []
        self.device = device or open_devices(options, self._warnings.append)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._load(options, progress or (lambda _: None), None if device else partial(self._reopen, options))
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.device.close()

    def generate(self, request: Request, cancelled: Callable[[], bool] = lambda: False) -> Iterator[Event]:
        """Started, prefill progress, the rounds, and Finished. A request that is refused leaves the cache as it was."""
        reply = self.prepare(request, cancelled)
        reply.setup.start_reply(self.device, len(reply.prompt.ids))
        for event in reply.events(self.info.name):
            if isinstance(event, Finished) and reply.drafters:
                self._saved_costs.write(self.policy.costs)
            yield event

    def answer(self, query: Query) -> TokenizedText:
        """It touches no device, so another thread may call it while a reply is under way."""
        if isinstance(query, Request):
            return TokenizedText(tuple(self.prepare(query, lambda: False).prompt.ids))
        return self._prompter.spell(query)

    def prepare(self, request: Request, cancelled: Callable[[], bool]) -> Reply:
        """Checks a request and sets up its reply. It touches no device, as `answer` calls it too."""
        prompt = self._prompter.prepare(request)
        if request.max_tokens is not None and request.max_tokens < 1:
            raise LocalspecError(f"The limit on a reply must be at least 1 token, not {request.max_tokens}.")
        room = self.info.context - len(prompt.ids)
        defaults = self._sampling.not_thinking if prompt.thinking_off else self._sampling.thinking
        setup = SamplerSetup(
            self.buffers.sampler, request.sampling, defaults, self._end_ids if request.ignore_eos else ()
        )
        setup.report_top(request.top_logprobs or 0)
        return Reply(
            session=self.session,
            policy=self.policy,
            drafters=self._drafters_named(request.drafters),
            setup=setup,
            write_masks=lambda masks: self.device.write(self.buffers.masks, masks),
            prompt=prompt,
            piece=self._prompter.piece,
            end_ids=self._end_ids,
            limit=min(room, request.max_tokens or room),
            top_logprobs=request.top_logprobs,
            cache_prompt=request.cache_prompt,
            cancelled=cancelled,
        )

    def reset_cache(self) -> None:
        """Forgets every earlier request: its cache, its reply, and how its drafts fared."""
        self.session.forget()

    def time_pass(self, rows: int, position: int = 0) -> float:
        """The seconds of one target pass with logits for each row. It empties the cache."""
        if not (1 <= rows <= MAX_DECODE_ROWS and 0 <= position <= self.info.context - rows):
            raise LocalspecError(f"A pass of {rows} rows at position {position} does not fit. Use a larger -c.")
        self.reset_cache()
        setup = SamplerSetup(self.buffers.sampler, Sampling(temperature=0), self._sampling.thinking)
        setup.start_round(self.device, position, certain_drafts=True)
        self.device.write(self.buffers.tokens, np.arange(rows) % self.buffers.sampler.vocabulary, position)
        return self.session.verify(Span(position, rows)).seconds

    def read_bandwidth(self) -> float | None:
        """Bytes a second, of doing nothing but read the weights. None on a card, where `doctor` has the figures."""
        return self.device.read_bandwidth()

    def _reopen(self, options: EngineOptions) -> Device:
        self.device.close()
        self._warnings.clear()
        self.device = open_devices(options, self._warnings.append)
        return self.device

    def _load(self, options: EngineOptions, report: Report, reopen: Callable[[], Device] | None) -> None:
        loaded = assemble(options, self.device, report, reopen)
        metadata, entry = loaded.target.file.metadata, loaded.target.entry
        self.session, self.buffers = loaded.session, loaded.state
        self.drafters = loaded.session.drafters  # the session's own list
        self._end_ids = loaded.tokenizer.vocabulary.stop_ids
        self._prompter = Prompter(metadata, loaded.tokenizer, loaded.info.context, loaded.state.sampler.vocabulary)
        self._sampling = sampling_defaults(entry, metadata)
        device, warnings = self.device.description, (*self._warnings, *loaded.info.warnings)  # loading may step down
        self.info = replace(loaded.info, device=device, warnings=warnings, chat_template=self._prompter.template.source)
        setup = {"model": str(self.info.path.absolute()), "bytes": self.info.file_bytes, "device": self.info.device}
        self._saved_costs = SavedCosts(setup | {"cache": [options.cache_type_k, options.cache_type_v]})
        self.policy.costs = self._saved_costs.read()

    def _drafters_named(self, names: Sequence[str] | None) -> list[Drafter]:
        if unknown := set(names or ()) - set(self.info.drafters):
            loaded = ", ".join(self.info.drafters) or "none"
            raise LocalspecError(f"No drafter named {min(unknown)!r} is loaded. Those loaded: {loaded}.")
        return [drafter for drafter in self.drafters if names is None or drafter.name in names]
