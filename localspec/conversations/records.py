"""What a conversation holds. These fields are the stored format: see store.py before changing one."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from localspec.conversations.totals import Count, Totals

# Each span of text from one source: the offset of its end, and its drafter, or None for the target.
Origins = list[tuple[Count, str | None]]
Ending = Literal["stop", "length", "cancelled", "error"]

TITLE_LENGTH = 80
_ENDINGS = {"cancelled": "stopped", "length": "cut off", "error": "broken off"}


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str
    tokens: Count | None = field(default=None, compare=False)  # as it is fenced, once a model has counted them

    def fenced(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        body = self.text.removesuffix("\n")
        return f"{self.name}:\n{fence}\n{body}\n{fence}"


@dataclass(frozen=True)
class AttachedImage:
    name: str
    sha256: str
    width: Count
    height: Count
    tokens: Count | None = field(default=None, compare=False)
    data: bytes = field(default=b"", compare=False, repr=False)  # has a line of its own. Empty if that is lost

    def note(self) -> str:
        return f"[The image {self.name} was left out here: you cannot see it.]"


Attached = Attachment | AttachedImage
ImagePart = Callable[[AttachedImage, bool], object]  # makes a part of a message; the flag is set in the last message


@dataclass(frozen=True)
class Question:
    text: str
    attachments: tuple[Attached, ...] = ()

    @property
    def images(self) -> list[AttachedImage]:
        return [each for each in self.attachments if isinstance(each, AttachedImage)]

    def content(self) -> str:
        """Without its images."""
        return "\n\n".join([*(each.fenced() for each in self.attachments if isinstance(each, Attachment)), self.text])

    def message(self, image_part: ImagePart | None, *, is_last: bool) -> dict[str, Any]:
        seen = [image_part(image, is_last) for image in self.images if image_part and image.data]
        notes = [image.note() for image in self.images if not (image_part and image.data)]
        text = "\n\n".join([*notes, self.content()])
        return {"role": "user", "content": [*seen, text] if seen else text}


@dataclass
class Reply:
    answer: str = ""
    thinking: str = ""
    answer_origins: Origins = field(default_factory=list)
    thinking_origins: Origins = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    ending: Ending | None = None  # None while it is under way
    model: str = ""  # its name

    def summary(self) -> list[str]:
        """Its main figures, in words."""
        totals = self.totals
        is_torn = self.ending == "error" and not totals.tokens  # its figures were lost
        parts = [] if is_torn else [f"{totals.tokens:,} token{'s' * (totals.tokens != 1)}"]
        parts += [f"{totals.tokens / totals.seconds:.1f} tok/s"] if totals.seconds else []
        parts += [f"{totals.accepted / totals.drafted:.0%} accepted"] if totals.drafted else []
        parts += [f"{totals.replayed / totals.tokens:.0%} replayed"] if totals.is_replay else []
        return parts + ([_ENDINGS[self.ending]] if self.ending in _ENDINGS else [])


@dataclass(frozen=True)
class Turn:
    question: Question
    reply: Reply  # the version that the conversation goes on from
    earlier: tuple[Reply, ...] = ()  # the other versions, from retries
    later: tuple[Reply, ...] = ()

    @property
    def versions(self) -> tuple[Reply, ...]:
        return *self.earlier, self.reply, *self.later


@dataclass(frozen=True)
class Settings:
    """What the user has chosen for the replies. None is the model's default."""

    sampling: dict[str, int | float] = field(default_factory=dict)
    max_tokens: int | None = None
    effort: str | None = None
    drafters: tuple[str, ...] | None = None
    draft_len: int | Literal["auto"] | None = None


@dataclass(frozen=True)
class Setup:
    model: str = ""  # what loads it
    system: str | None = None
    trimmed: Count = 0  # the first turns, which the model no longer sees
    title: str | None = None  # in place of the start of the first message
    settings: Settings = field(default_factory=Settings)


@dataclass
class Conversation:
    setup: Setup = field(default_factory=Setup)
    turns: list[Turn] = field(default_factory=list)
    unanswered: Question | None = None

    @property
    def questions(self) -> list[Question]:
        return [turn.question for turn in self.turns] + ([self.unanswered] if self.unanswered else [])

    @property
    def images(self) -> list[AttachedImage]:
        return [image for question in self.questions for image in question.images]

    @property
    def title(self) -> str:
        opening = self.setup.title or (self.questions[0].text if self.questions else "")
        return " ".join(opening[: 4 * TITLE_LENGTH].split())[:TITLE_LENGTH] or "Untitled"

    def up_to(self, count: int) -> "Conversation":
        """A copy with only the first turns."""
        return Conversation(replace(self.setup, trimmed=min(self.setup.trimmed, count)), self.turns[:count])

    def messages(self, question: Question, image_part: ImagePart | None = None) -> list[dict[str, Any]]:
        """What the model sees when it is asked `question` next. Without `image_part`, each image is a note."""
        messages = [] if self.setup.system is None else [{"role": "system", "content": self.setup.system}]
        for turn in self.turns[self.setup.trimmed :]:
            thought = {"reasoning_content": turn.reply.thinking} if turn.reply.thinking else {}
            messages.append(turn.question.message(image_part, is_last=False))
            messages.append({"role": "assistant", "content": turn.reply.answer, **thought})
        return [*messages, question.message(image_part, is_last=True)]

    def searchable_text(self) -> str:
        answers = (reply.answer for turn in self.turns for reply in turn.versions)
        questions = (question.content() for question in self.questions)
        names = (image.name for image in self.images)
        return "\n".join([*answers, *questions, *names, self.setup.title or "", self.setup.model])
