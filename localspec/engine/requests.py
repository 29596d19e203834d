"""What a front end asks of the engine. Cheap to import, and safe to send to the worker process."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal

from localspec.text.parts import Schema
from localspec.text.parts import Tool as Tool

MAX_IMAGES = 500  # in one request


@dataclass(frozen=True)
class EngineOptions:
    """What to load, and where. None leaves the choice to the catalogue, the file or the machine."""

    model: str
    _: KW_ONLY
    device: str = "auto"
    draft: str = "auto"  # auto, none, or a comma list of lookup, mtp and models
    draft_max: int | None = None  # a cap for the policy
    draft_len: int | None = None  # a fixed length, which turns the policy off
    context: int | None = None
    parallel: int = 1  # slots: the requests that are decoded together. They share the context
    shrink_parallel: bool = False  # True takes fewer slots, with a warning, if that many do not fit
    threads: int | None = None
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    cache_ram: int | None = None  # MiB of host memory for other conversations and checkpoints
    cache_disk: int | None = None  # MiB of disk for them
    long_lived: bool = False  # a server or a chat, for which the disk and the vision tower are on by default
    kernels: str = "fast"  # or safe, on a GPU
    split: str | None = None  # tensor or layer, for several cards
    tensor_split: str | None = None  # the shares of a layer split, such as "3,1"
    device_draft: str | None = None  # where draft models run, if not with the target
    gpu_layers: int | None = None  # llama.cpp's -ngl. A card takes every layer, so fewer are refused
    expert_vram: int | None = None  # MiB of each card for a cache of experts, which then live in the host's memory
    n_cpu_moe: int | None = None  # llama.cpp's. The experts of all the other layers are added to that budget
    mmproj: str | None = None  # the vision tower: auto, none, or its file
    image_min_tokens: int | None = None  # an image is scaled to take at least so many
    image_max_tokens: int | None = None  # and at most
    chat_template_file: str | None = None  # in place of the file's own template
    logits_all: bool = False  # a verify pass keeps every row's logits, for Engine.logits
    fetch_drafters: bool = True  # False leaves out an optional drafter or vision tower that is not on disk
    defaults: "Request | None" = field(default=None, hash=False)  # a server's, for what a request leaves out
    given: frozenset[str] = field(default=frozenset(), compare=False)  # fields that the model's entry must not set

    @property
    def chosen(self) -> set[str]:
        """The fields that were given, or that differ from their defaults. Slots that may shrink are a default."""
        changed = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        return (changed | self.given | {"parallel"}) - ({"parallel"} if self.shrink_parallel else set())

    @property
    def uses_cache_disk(self) -> bool:
        return self.long_lived if self.cache_disk is None else self.cache_disk != 0

    @property
    def mmproj_choice(self) -> str:
        return self.mmproj or ("auto" if self.long_lived else "none")

    def for_another_model(self) -> "EngineOptions":
        """What was chosen for one model need not suit another."""
        draft = self.draft if self.draft in ("none", "lookup") else "auto"
        unset: dict[str, Any] = dict.fromkeys(
            ("context", "gpu_layers", "expert_vram", "n_cpu_moe", "chat_template_file")
        )
        unset |= {} if self.mmproj in ("auto", "none") else {"mmproj": None}
        return replace(self, **unset, defaults=None, draft=draft, given=self.given - {*unset, "draft"})


@dataclass(frozen=True)
class Sampling:
    """Sampler settings. None takes the catalogue's value, else the file's, else llama.cpp's default."""

    temperature: float | None = None
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None  # this and frequency count the reply's tokens, never the prompt's
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None  # tokens that the penalties look back over; -1 is all
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    seed_offset: int = 0  # added to any seed, the catalogue's too, so that a request's n choices differ


@dataclass(frozen=True)
class Image:
    """A PNG, JPEG, WebP or GIF file. If the model cannot see it, a new one is an ImageError, and any other a note."""

    data: bytes = field(repr=False)
    is_new: bool = True  # the user has only now sent it, and would be misled by a reply without it
    name: str = ""  # for that error: its file, or where it stands in the request


@dataclass(frozen=True)
class Chat:
    """Messages for the model's chat template, each with a "role" and a "content": a string, or strings and Images.

    An assistant's message may add "reasoning_content", and "tool_calls" of {"id", "name", "arguments"}, the arguments
    as an object or as JSON text. A message with the role "tool" may add "tool_call_id".
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None  # the one tool that may be called
    parallel_calls: bool = True
    effort: str | None = None  # none, minimal, low, medium, high, xhigh or max; None is the template's default
    thinking_budget: int | None = None  # tokens, after which the thinking is closed
    thinking_start: str = ""  # with no answer_start, thinking for the model to continue; else the thinking before it
    answer_start: str = ""  # text for the model to continue. It may open with its thinking, in <think> tags
    generation_prompt: bool = True  # False leaves out the opening of the assistant's turn
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


@dataclass(frozen=True)
class Infill:
    """Fill in the middle: the reply is what goes between the prefix and the suffix."""

    prefix: str
    suffix: str
    line: str = ""  # the end of the prefix, tokenized apart
    files: Sequence[tuple[str, str]] | None = None  # names and texts. None leaves out the repository's frame too


DraftLength = int | Literal["auto"]  # a fixed length, or the policy's
RawPrompt = str | Sequence[int | str]  # it gets no template, and its special tokens are parsed


@dataclass(frozen=True)
class Request:
    """One reply."""

    prompt: Chat | Infill | RawPrompt
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None runs to the end of the reply or of the context
    stop: Sequence[str] = ()
    ignore_eos: bool = False  # bans the end-of-sequence tokens, as llama.cpp does
    drafters: Sequence[str] | None = None  # names from ModelInfo.drafters; None is all, empty is plain decoding
    cache_prompt: bool = True  # False takes nothing from earlier requests, and leaves their cache as it is
    schema: Schema | None = None  # the answer must be JSON that obeys it
    top_logprobs: int | None = None  # any number, 0 included, fills Round.tokens
    grammar: str | None = None  # GBNF, which the answer must obey
    min_indent: int = 0  # a new line with less indentation ends the reply
    max_seconds: float | None = None  # of decoding, after which the reply ends with its line
    return_prompt: bool = False  # fills Finished.prompt
    draft_len: DraftLength | None = None  # None is that of the engine's options


@dataclass(frozen=True)
class Tokenize:
    text: str
    add_special: bool = False
    parse_special: bool = True


@dataclass(frozen=True)
class Detokenize:
    ids: Sequence[int]


@dataclass(frozen=True)
class Render:
    """The prompt that a Request with this chat, schema and grammar gets, however long it is."""

    chat: Chat
    schema: Schema | None = None
    grammar: str | None = None


Query = Tokenize | Detokenize | Render  # answered with a TokenizedText, even while a reply is under way
