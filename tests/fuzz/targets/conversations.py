"""A saved conversation: opened, exported, drawn, and saved again."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path

from localspec.conversations.export import as_markdown
from localspec.conversations.records import (
    AttachedImage,
    Attachment,
    Conversation,
    Question,
    Reply,
    Settings,
    Setup,
    Turn,
)
from localspec.conversations.store import Saved, as_file, read_without_images
from localspec.conversations.totals import Rate, Totals
from localspec.engine.events import ModelInfo
from localspec.engine.requests import Request
from localspec.tui.attaching import image_part
from localspec.tui.rendering.look import DARK, Look
from localspec.tui.session import Session
from localspec.tui.settings import as_request, describe_settings
from localspec.tui.stats import conversation_stats
from localspec.tui.widgets.blocks import QuestionBlock, ReplyBlock
from localspec.tui.widgets.status import Status

IS_JSON = True

_SAMPLE = Path(__file__).parents[2] / "conversations/version-1.jsonl"
_IMAGE = b"GIF89a" + bytes(60)
_MARKDOWN = "# A\n\n1. *b* [c](d)\n   > e\n\n| f | g |\n|---|---|\n| h | i |\n\n```python\nx = '"


def seeds():
    lines = list(map(json.loads, _SAMPLE.read_text().splitlines()))
    lines += [{"question": {"text": "a"}}, {"reply": {"answer": _MARKDOWN, "totals": {"rounds": 1}, "ending": "stop"}}]
    rate = Rate(5, 6)
    totals = Totals(9, 2, 8, 3, 6, 5, 0.5, {"mtp": rate}, [rate], 1, 7, 0.1, 0.2, 0.5, 1.0)
    versions = [Reply("b", totals=totals, ending="length", model="model") for _ in range(3)]
    settings = Settings({"top_k": 5, "min_p": 0.1}, 9, "low", ("mtp",), 4)
    image = AttachedImage("d.gif", hashlib.sha256(_IMAGE).hexdigest(), 1, 1, 66, _IMAGE)
    turn = Turn(Question("a", (Attachment("b", "c", 1), image)), versions[0], (versions[1],), (versions[2],))
    written = as_file(Conversation(Setup("model", None, 0, "t", settings), [turn])).decode().splitlines()
    current = list(map(json.loads, written))
    current += [{"continued": current[4]}]
    return [json.dumps({"lines": each}).encode() for each in (lines, current, written)]  # only the last can be skipped


@contextmanager
def target(folder):
    path = folder / "saved.jsonl"

    def run(data):
        lines = json.loads(data or "{}").get("lines")
        lines = lines if isinstance(lines, list) else [lines]
        path.write_text(
            "".join(f"{line if str(line).isascii() and type(line) is str else json.dumps(line)}\n" for line in lines)
        )
        saved = Saved.open(path)
        conversation = saved.conversation
        as_markdown(conversation)
        conversation.searchable_text()
        seen = len(conversation.turns) - conversation.up_to(len(conversation.turns)).setup.trimmed
        messages = conversation.messages(Question(""), image_part)
        assert sum(message["role"] == "assistant" for message in messages) == seen
        assert read_without_images(path) == conversation
        assert all(
            hashlib.sha256(image.data).hexdigest() == image.sha256 for image in conversation.images if image.data
        )
        session = Session(saved, Request(""), print)
        name = conversation.turns[-1].reply.model if conversation.turns else "model"  # or no figures are shown
        session.info = ModelInfo(name, Path(), "cpu", 1, 8192, ("mtp",), 0, 0, 0)
        conversation_stats(conversation)
        describe_settings(session.settings, session.info)
        as_request(session.settings, session.flags)
        for look in (Look(DARK, width=40), Look(DARK, width=40, origins=True, thinking=True)):
            Status(session, look).panel(40)
            Status(session, look).line(200)
            for turn in conversation.turns:
                for block in (QuestionBlock(turn.question, 1), ReplyBlock(turn.reply)):
                    assert [line for section in block.sections(look) for line in section.lines(look)]
        saved.add(Question("a"))
        assert Saved.open(saved.path).conversation == conversation

    yield run
