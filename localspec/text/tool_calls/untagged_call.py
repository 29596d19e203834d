"""Decides whether text is a whole call that lacks only its opening <tool_call>. Until then it may be prose."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar

from localspec.text.parts import CALL_CLOSE
from localspec.text.tool_calls.scanning import UNDECIDED, match


class UntaggedCall(ABC):
    """`is_call` takes the whole text so far each time, and scans only what is new."""

    opening: ClassVar[str]  # what such a call starts with

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._read = 0
        self._ended = False  # `_read` is where </tool_call> should be

    def is_call(self, text: str) -> bool | None:
        """None while it depends on what follows."""
        if not self._ended and not self._may_be_call(text):
            return False
        if not self._ended or (end := match(text, self._read, CALL_CLOSE)) == UNDECIDED:
            return None
        return end >= 0

    @abstractmethod
    def lacks_only_closing(self, text: str) -> bool:
        """Whether it is a call if the reply ends here."""

    @abstractmethod
    def _may_be_call(self, text: str) -> bool:
        """Reads on, and sets `_ended` at the call's end."""
