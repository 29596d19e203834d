"""From a request to a sequence: fills in the defaults, checks it, and prepares its prompt. It touches no device."""

from collections.abc import Callable
from dataclasses import replace

from localspec.engine.defaults import chat_with, request_with
from localspec.engine.events import ModelInfo, TokenizedText
from localspec.engine.images.placeholders import Vision
from localspec.engine.loading.sources import ModelFiles
from localspec.engine.output import Output
from localspec.engine.prompts import Prompter
from localspec.engine.requests import Chat, Detokenize, EngineOptions, Query, Render, Request
from localspec.engine.sampling import SamplingParams, given_settings
from localspec.engine.sequence import Sequence
from localspec.errors import LocalspecError
from localspec.hub.sampling_defaults import SamplingDefaults, sampling_defaults
from localspec.program.operands import MAX_DRAFTS


class InputProcessor:
    """Safe to share between threads. `width` is that of the model's logits.

    Its `info` adds the template and the default sampler to the one that it is given.
    """

    def __init__(
        self,
        options: EngineOptions,
        files: ModelFiles,
        info: ModelInfo,
        width: int,
        vision: Vision | str,
        warn: Callable[[str], None],
    ) -> None:
        entry, metadata, vocabulary = files.target.entry, files.target.file.metadata, files.tokenizer.vocabulary
        self._width, self._end_ids, self._suppressed = width, vocabulary.stop_ids, vocabulary.suppressed_ids
        self._prompter = Prompter(
            metadata, files.tokenizer, info.context, width, options.chat_template_file, vision, warn
        )
        self._defaults, self._system = options.defaults or Request(""), entry.system
        flags = given_settings(self._defaults.sampling)
        self._sampling = SamplingDefaults(*({**each, **flags} for each in sampling_defaults(entry, metadata)))
        thinking, direct = (SamplingParams(width, self._defaults.sampling, each).settings for each in self._sampling)
        self.info = replace(
            info,
            chat_template=self._prompter.template.source,
            template_caps=self._prompter.template_caps,
            sampling=thinking,
            sampling_without_thinking={name: value for name, value in direct.items() if value != thinking[name]},
        )
        if options.chat_template_file or (isinstance(usual := self._defaults.prompt, Chat) and usual != Chat(())):
            self.answer(Render(Chat([{"role": "user", "content": "Hello"}])))  # else every request would fail

    def prepare(self, request: Request) -> Sequence:
        prompt = self._prompter.prepare(request := request_with(request, self._defaults, self._system))
        if request.max_tokens is not None and request.max_tokens < 1:
            raise LocalspecError(f"The limit on a reply must be at least 1 token, not {request.max_tokens}.")
        defaults = self._sampling.not_thinking if prompt.thinking_off else self._sampling.thinking
        banned = self._suppressed | self._end_ids if request.ignore_eos else self._suppressed
        sampling = SamplingParams(self._width, request.sampling, defaults, banned, request.top_logprobs or 0)
        if unknown := set(request.drafters or ()) - set(self.info.drafters):
            loaded = ", ".join(self.info.drafters) or "none"
            raise LocalspecError(f"No drafter named {min(unknown)!r} is loaded. Those loaded: {loaded}.")
        if isinstance(length := request.draft_len, int):
            if not 0 <= length <= MAX_DRAFTS:
                raise LocalspecError(f"draft_len must be auto, or from 0 to {MAX_DRAFTS}, not {length}.")
            if length and not self.info.drafters:
                raise LocalspecError("A draft length needs a drafter, and none is loaded.")
        room = self.info.context - len(prompt.ids)
        output = Output(
            prompt.reader,
            self._prompter.piece,
            self._end_ids,
            request.top_logprobs,
            context=self.info.context,
            prompt=self.answer(Detokenize(prompt.ids)).text if request.return_prompt else "",
            sampling=sampling.settings,
        )
        return Sequence(
            prompt.ids,
            request.cache_prompt,
            images=prompt.images,
            max_tokens=min(room, request.max_tokens or room),
            sampling=sampling,
            constraints=prompt.constraints,
            output=output,
            drafters=request.drafters,
            draft_len=request.draft_len,
        )

    def answer(self, query: Query) -> TokenizedText:
        if isinstance(query, Render):
            query = replace(query, chat=chat_with(query.chat, self._defaults, self._system))
        return self._prompter.answer(query)
