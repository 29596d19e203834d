"""<function=NAME> and <parameter=KEY> in <tool_call> tags, as Qwen writes calls since Qwen3-Coder."""

from localspec.text.formats.format import ReplyFormat
from localspec.text.grammar.lark import literal
from localspec.text.grammar.notation import XML
from localspec.text.parts import CALL_OPEN, FUNCTION
from localspec.text.tool_calls.xml_calls import XmlCallParser


class QwenXml(ReplyFormat):
    parser = XmlCallParser
    notation = XML
    call_separator = f"\n{CALL_OPEN}"

    def call_head(self, name: str) -> str:
        return literal(f"\n{FUNCTION}{name}>\n")

    def untagged_head(self, name: str) -> str:
        return literal(f"{FUNCTION}{name}>\n")

    def call_body(self, arguments: str) -> str:
        return f'"<" {arguments}'
