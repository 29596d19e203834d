"""A copy of a conversation's start, with a title of its own."""

import itertools
import re
from contextlib import suppress
from dataclasses import replace

from localspec.conversations.records import Conversation
from localspec.conversations.store import read_without_images, saved_paths
from localspec.errors import LocalspecError


def fork(conversation: Conversation, turns: int) -> Conversation:
    """It reads every saved conversation, which is slow. A fork with no turn is named by its first message."""
    copy, original = conversation.up_to(turns), re.sub(r"^Fork \d+ of ", "", conversation.title)
    if not turns:
        return replace(copy, setup=replace(copy.setup, title=None))
    taken = {conversation.title}
    for path in saved_paths():
        with suppress(LocalspecError):  # /chats reports an unreadable one
            taken.add(read_without_images(path).title)
    titled = (replace(copy, setup=replace(copy.setup, title=f"Fork {n} of {original}")) for n in itertools.count(1))
    return next(each for each in titled if each.title not in taken)
