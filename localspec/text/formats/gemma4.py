"""Gemma 4: <|channel>thought…<channel|>, and <|tool_call>call:NAME{key:VALUE}<tool_call|>."""

from typing import Any

from localspec.text.formats.format import ReplyFormat
from localspec.text.formats.history import Message, with_exchanges
from localspec.text.grammar.lark import literal
from localspec.text.grammar.notation import GEMMA4
from localspec.text.parts import GEMMA4_QUOTE
from localspec.text.thinking import ThinkingTags
from localspec.text.tool_calls.gemma4_calls import Gemma4CallParser

_THINKING = ThinkingTags(
    "<|channel>thought", "<channel|>", opening="<|channel>thought\n", closing="\n<channel|>", recurs=True
)


class Gemma4(ReplyFormat):
    parser = Gemma4CallParser
    notation = GEMMA4
    markup = ("<|channel>", GEMMA4_QUOTE)
    call_separator = Gemma4CallParser.tags[0]

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.thinking, self.is_sure_to_think = _THINKING, True
        self._reads_tool_role = "tool_call_id" in template  # the first release reads only `tool_responses`

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"enable_thinking": False} | given

    def history(self, messages: list[Message]) -> list[Message]:
        """Calls and results stand inside the model's turn, which any text ends.

        The template opens no turn after an `assistant` message, even one that ended its own. So text has the role
        `model`, and that of a message with calls follows their results, where the template would put it too.
        """
        shown: list[Message] = []
        turns = list(with_exchanges(messages))
        for at, (message, exchanges) in enumerate(turns):
            if not exchanges:
                shown.append(message | {"role": "model"} if message["role"] == "assistant" else message)
                continue
            # The template names a result by its call's id, which clients may repeat or leave out.
            calls: list[dict[str, Any]] = [call | {"id": str(index)} for index, (call, _) in enumerate(exchanges)]
            results = [(calls[index], result["content"]) for index, (_, result) in enumerate(exchanges) if result]
            shown.append(message | {"content": "", "tool_calls": calls})
            if self._reads_tool_role:
                shown += ({"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in results)
            else:
                responses = [{"name": call["function"]["name"], "response": text} for call, text in results]
                shown[-1]["tool_responses"] = responses
            if message["content"].strip() or (at + 1 < len(turns) and turns[at + 1][0]["role"] != "assistant"):
                shown.append({"role": "model", "content": message["content"]})
        return shown

    def call_head(self, name: str) -> str:
        return literal(f"call:{name}")

    def call_body(self, arguments: str) -> str:
        return f"{arguments} {literal(self.parser.closing)}"
