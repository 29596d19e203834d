"""/v1/completions"""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from pydantic import StrictInt

from localspec.engine.events import Finished, Round, Started
from localspec.engine.requests import Request
from localspec.server.errors import unsupported
from localspec.server.protocols.chunks import ChunkFields, ChunkWriter
from localspec.server.protocols.common import Generation, Json, Writer, answer_tokens, logprob_entry


class Completion(Generation, ChunkFields):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Generation.UNSUPPORTED,
        "echo": (False,),
        "suffix": ("",),
    }

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None

    def translate(self) -> tuple[Request, Writer]:
        request = self.request(
            self._prompt(), schema=self.wanted_schema(), top_logprobs=self.token_detail(self.logprobs)
        )
        return request, _CompletionWriter(self, self.logprobs is not None)

    def _prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        batch = [each for each in self.prompt if not isinstance(each, int)]
        if len(batch) > 1:
            raise unsupported("prompt as a list of several prompts", "Send one request for each.")
        return batch[0] if batch else [each for each in self.prompt if isinstance(each, int)]


class _CompletionWriter(ChunkWriter):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"
    _offset = 0

    def opening(self, started: Started | None) -> Iterable[str]:
        return [self.keep_alive()]

    def empty_choice(self) -> Json:
        return {"text": ""}

    def round_choices(self, done: Round) -> list[Json]:
        return [{"text": done.text}] if done.text else []

    def whole_choice(self, reply: Finished) -> Json:
        return {"text": reply.text}

    def logprobs_of(self, rounds: Sequence[Round]) -> Json | None:
        entries = list(map(logprob_entry, answer_tokens(rounds)))
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        columns = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Reversed, so that of two tokens that show as the same text the likelier stands.
            "top_logprobs": [{top["token"]: top["logprob"] for top in each["top_logprobs"][::-1]} for each in entries],
            "text_offset": offsets,
        }
        return columns if entries else None
