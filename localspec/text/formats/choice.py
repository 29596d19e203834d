"""Chooses the format from the tags that a chat template writes."""

from localspec.text.formats.format import ReplyFormat
from localspec.text.formats.gemma4 import Gemma4
from localspec.text.formats.granite import Granite
from localspec.text.formats.harmony import Harmony
from localspec.text.formats.hermes import Hermes
from localspec.text.formats.mistral import Mistral
from localspec.text.formats.qwen_xml import QwenXml

_SIGNS: dict[type[ReplyFormat], tuple[str, ...]] = {
    Harmony: ("<|start|>", "<|channel|>", "<|message|>"),
    Gemma4: ("<|turn>", "<|tool_call>"),
    Mistral: ("[TOOL_CALLS]", "[ARGS]"),
    Granite: ("<|start_of_role|>", "<|tool_call|>"),
    QwenXml: ("<tool_call>", "<function=", "<parameter=", "tools"),
}


def format_of(template: str) -> ReplyFormat:
    return next((kind for kind, signs in _SIGNS.items() if all(sign in template for sign in signs)), Hermes)(template)


def knows_thinking(template: str) -> bool:
    return format_of(template).thinking is not None
