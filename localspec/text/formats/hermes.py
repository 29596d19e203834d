"""A JSON object in <tool_call> tags, as Hermes and Qwen 2.5 and 3 write it. Also for a template without tools."""

from localspec.text.formats.format import ReplyFormat
from localspec.text.grammar.lark import literal
from localspec.text.parts import CALL_CLOSE, CALL_OPEN
from localspec.text.tool_calls.json_calls import JsonCallParser, object_head


class Hermes(ReplyFormat):
    parser = JsonCallParser
    call_separator = f"\n{CALL_OPEN}"

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.knows_tools = CALL_OPEN in template and "tools" in template

    def call_head(self, name: str) -> str:
        return literal(f"\n{object_head(name)}")

    def call_body(self, arguments: str) -> str:
        return f"{arguments} " + literal(f"}}\n{CALL_CLOSE}")
