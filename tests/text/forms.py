"""Each format, and a reply as its models write one."""

import json

from server.scripted import xml_call

from localspec.text.formats.gemma4 import Gemma4
from localspec.text.formats.granite import Granite
from localspec.text.formats.harmony import Harmony
from localspec.text.formats.hermes import Hermes
from localspec.text.formats.mistral import Mistral
from localspec.text.formats.qwen_xml import QwenXml
from localspec.text.grammar.notation import gemma4_text

FORMATS = {
    "xml": QwenXml("<think>"),
    "json": Hermes("<think>"),
    "harmony": Harmony(""),
    "gemma4": Gemma4(""),
    "mistral": Mistral("[THINK][CALL_ID]"),
    "granite": Granite(""),
}


def call_text(form, name, arguments, **options):
    """`options` are those of json.dumps."""
    written = json.dumps(arguments, ensure_ascii=False, **options)
    if form == "xml":
        texts = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, **options)
            for key, value in arguments.items()
        }
        return xml_call(name, **texts)
    return {
        "json": f'<tool_call>\n{{"name": "{name}", "arguments": {written}}}\n</tool_call>',
        "harmony": f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{written}",
        "gemma4": f"<|tool_call>call:{name}{gemma4_text(arguments)}<tool_call|>",
        "mistral": f"[TOOL_CALLS]{name}[ARGS]{written}",
        "granite": f'<|tool_call|>[{{"name": "{name}", "arguments": {written}}}]',
    }[form]
