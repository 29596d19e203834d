"""A model and its drafters, loaded on a device and ready for requests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np

from localspec.backends.choice import open_device
from localspec.backends.device import Device
from localspec.engine.assembly import assemble
from localspec.engine.events import Event
from localspec.engine.loading import Report, make_policy
from localspec.engine.reply import Reply
from localspec.engine.requests import Chat, EngineOptions, Request, Sampling
from localspec.engine.sampling import SamplerSetup, default_sampling
from localspec.errors import ContextOverflowError, LocalspecError
from localspec.program.operands import VERIFY_ROWS
from localspec.program.round_state import Span
from localspec.speculation.drafter import Drafter
from localspec.text.stream import TextStream
from localspec.text.template import ChatTemplate


class Engine:
    """Serves one request at a time. `device` stands in for the one that the options name."""

    def __init__(self, options: EngineOptions, progress: Report | None = None, *, device: Device | None = None) -> None:
        self._policy = make_policy(options)
        self._device = device or open_device(options.device, options.threads)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._load(options, progress or (lambda _: None))
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._device.close()

    def generate(self, request: Request, cancelled: Callable[[], bool] = lambda: False) -> Iterator[Event]:
        """Prefill progress, the rounds, and then Finished. A request that is refused leaves the cache as it was."""
        vocabulary = self._tokenizer.vocabulary
        prompt = self._prompt_ids(request.prompt)
        if request.max_tokens is not None and request.max_tokens < 1:
            raise LocalspecError(f"The limit on a reply must be at least 1 token, not {request.max_tokens}.")
        room = self.info.context - len(prompt)
        banned = vocabulary.stop_ids if request.ignore_eos else ()
        reply = Reply(
            session=self._session,
            policy=self._policy,
            drafters=self._drafters_named(request.drafters),
            setup=SamplerSetup(self._state.sampler, request.sampling, self._default_sampling, banned),
            stream=TextStream(vocabulary, request.stop),
            end_ids=vocabulary.stop_ids,
            limit=min(room, request.max_tokens or room),
            cancelled=cancelled,
        )
        if not request.cache_prompt:
            self._session.forget()
        reply.setup.start_reply(self._device)
        yield from reply.events(prompt, self.info.name)

    def time_pass(self, rows: int, position: int = 0) -> float:
        """The seconds of one target pass with logits for each row. It empties the cache."""
        if not (1 <= rows <= VERIFY_ROWS and 0 <= position <= self.info.context - rows):
            raise LocalspecError(f"A pass of {rows} rows at position {position} does not fit. Use a larger -c.")
        self._session.forget()
        setup = SamplerSetup(self._state.sampler, Sampling(temperature=0), self._default_sampling)
        setup.start_round(self._device, position, certain_drafts=True)
        self._device.write(self._state.tokens, np.arange(rows) % self._state.sampler.vocabulary, position)
        return self._session.verify(Span(position, rows)).seconds

    def _load(self, options: EngineOptions, report: Report) -> None:
        loaded = assemble(options, self._device, report)
        metadata = loaded.target.file.metadata
        self.info, self._session, self._state = loaded.info, loaded.session, loaded.state
        self._tokenizer = loaded.tokenizer
        self._template = ChatTemplate(metadata, self._tokenizer)
        self._default_sampling = default_sampling(metadata, loaded.target.entry.sampling)

    def _prompt_ids(self, prompt: Chat | str | Sequence[int]) -> list[int]:
        if isinstance(prompt, Chat):
            ids = self._template.encode(prompt.messages)
        elif isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, add_special=True, parse_special=True)
        else:
            ids = list(prompt)
        if not ids:
            raise LocalspecError("The prompt is empty. Give some text to continue.")
        if min(ids) < 0 or max(ids) >= len(self._tokenizer.vocabulary):
            raise LocalspecError(f"The prompt's token ids must be from 0 to {len(self._tokenizer.vocabulary) - 1}.")
        if len(ids) >= self.info.context:
            raise ContextOverflowError(
                f"The prompt has {len(ids):,} tokens, which leaves no room in a context of {self.info.context:,}. "
                "Shorten it, or raise -c."
            )
        return ids

    def _drafters_named(self, names: Sequence[str] | None) -> list[Drafter]:
        if unknown := set(names or ()) - set(self.info.drafters):
            loaded = ", ".join(self.info.drafters) or "none"
            raise LocalspecError(f"No drafter named {min(unknown)!r} is loaded. Those loaded: {loaded}.")
        return [drafter for drafter in self._session.drafters if names is None or drafter.name in names]
