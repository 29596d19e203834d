"""What a conversation holds. These fields are the stored format: see store.py before changing one."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

Count = Annotated[int, Field(ge=0, lt=2**63)]  # checked when a file is read
# Each span of text from one source: the offset of its end, and its drafter, or None for the target.
Origins = list[tuple[Count, str | None]]
Ending = Literal["stop", "length", "cancelled", "error"]

_TITLE_LENGTH = 80


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str

    def fenced(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        body = self.text.removesuffix("\n")
        return f"{self.name}:\n{fence}\n{body}\n{fence}"


@dataclass(frozen=True)
class Question:
    text: str
    attachments: tuple[Attachment, ...] = ()

    def content(self) -> str:
        return "\n\n".join([*(attachment.fenced() for attachment in self.attachments), self.text])


@dataclass
class Totals:
    prompt: Count = 0
    cached: Count = 0
    tokens: Count = 0
    rounds: Count = 0
    drafted: Count = 0
    accepted: Count = 0
    seconds: float = 0.0


@dataclass
class Reply:
    answer: str = ""
    thinking: str = ""
    answer_origins: Origins = field(default_factory=list)
    thinking_origins: Origins = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    ending: Ending | None = None  # None while it is under way


@dataclass(frozen=True)
class Turn:
    question: Question
    reply: Reply


@dataclass(frozen=True)
class Setup:
    model: str = ""
    system: str | None = None
    trimmed: Count = 0  # the first turns, which the model no longer sees


@dataclass
class Conversation:
    setup: Setup = field(default_factory=Setup)
    turns: list[Turn] = field(default_factory=list)
    unanswered: Question | None = None

    @property
    def questions(self) -> list[Question]:
        return [turn.question for turn in self.turns] + ([self.unanswered] if self.unanswered else [])

    @property
    def title(self) -> str:
        opening = self.questions[0].text if self.questions else ""
        return " ".join(opening[: 4 * _TITLE_LENGTH].split())[:_TITLE_LENGTH] or "Untitled"

    def up_to(self, count: int) -> "Conversation":
        """A copy with only the first turns."""
        return Conversation(replace(self.setup, trimmed=min(self.setup.trimmed, count)), self.turns[:count])

    def messages(self, question: Question) -> list[dict[str, str]]:
        """What the model sees when it is asked `question` next."""
        messages = [] if self.setup.system is None else [{"role": "system", "content": self.setup.system}]
        for turn in self.turns[self.setup.trimmed :]:
            thought = {"reasoning_content": turn.reply.thinking} if turn.reply.thinking else {}
            messages.append({"role": "user", "content": turn.question.content()})
            messages.append({"role": "assistant", "content": turn.reply.answer, **thought})
        return [*messages, {"role": "user", "content": question.content()}]

    def searchable_text(self) -> str:
        texts = [self.setup.model, *(question.content() for question in self.questions)]
        return "\n".join(texts + [turn.reply.answer for turn in self.turns]).casefold()
