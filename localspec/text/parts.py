"""What a reply is made of, and the tools that it may call. Cheap to import."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Schema = Mapping[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PARAMETER, PARAMETER_END, FUNCTION, FUNCTION_END = "<parameter=", "</parameter>", "<function=", "</function>"
GEMMA4_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False  # its calls obey the schema even where a call is optional


@dataclass(frozen=True)
class Candidate:
    id: int
    piece: bytes
    logprob: float  # before any sampler


@dataclass(frozen=True)
class Token(Candidate):
    """The logprob is NaN for a token that was forced, to close the thinking."""

    place: Literal["thinking", "answer", "end"]
    top: tuple[Candidate, ...]


@dataclass(frozen=True)
class Part:
    """A piece of a reply. A tool call is one "call" (the tool's name), any "arguments" (JSON text), and "call_end".

    A call that was cut off has no "call_end".
    """

    kind: Literal["thinking", "content", "call", "arguments", "call_end"]
    text: str = ""
    start: int = field(default=0, compare=False)  # content's offset in the reply, in characters; gaps were markup
    tokens: tuple[Token, ...] = field(default=(), compare=False)  # content's tokens, if logprobs were asked for
