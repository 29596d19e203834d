"""A saved conversation: opened, exported, drawn, and saved again."""

import json
from contextlib import contextmanager
from pathlib import Path

from localspec.conversations.export import as_markdown
from localspec.conversations.records import Question
from localspec.conversations.store import Saved
from localspec.engine.events import ModelInfo
from localspec.engine.requests import Request
from localspec.tui.rendering.look import DARK, Look
from localspec.tui.session import Session
from localspec.tui.widgets.blocks import QuestionBlock, ReplyBlock
from localspec.tui.widgets.status import Status

IS_JSON = True

_SAMPLE = Path(__file__).parents[2] / "conversations/version-1.jsonl"
_MARKDOWN = "# A\n\n1. *b* [c](d)\n   > e\n\n| f | g |\n|---|---|\n| h | i |\n\n```python\nx = '"


def seeds():
    lines = list(map(json.loads, _SAMPLE.read_text().splitlines()))
    lines += [{"question": {"text": "a"}}, {"reply": {"answer": _MARKDOWN, "totals": {"rounds": 1}, "ending": "stop"}}]
    return [json.dumps({"lines": lines}).encode()]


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
        assert sum(message["role"] == "assistant" for message in conversation.messages(Question(""))) == seen
        session = Session(saved, Request(""), print)
        session.info = ModelInfo("model", Path(), "cpu", 1, 8192, ("mtp",), 0, 0, 0)
        for look in (Look(DARK, width=40), Look(DARK, width=40, origins=True, thinking=True)):
            Status(session, look).panel(40)
            Status(session, look).line(200)
            for turn in conversation.turns:
                for block in (QuestionBlock(turn.question, 1), ReplyBlock(turn.reply)):
                    assert [line for section in block.sections(look) for line in section.lines(look)]
        saved.add(Question("a"))
        assert Saved.open(saved.path).conversation == conversation

    yield run
