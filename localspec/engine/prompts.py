"""The text side of a request: its prompt's ids, and how its reply is to be read and steered. It touches no device."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from localspec.engine.events import PromptTooLongError, Spelling
from localspec.engine.requests import Chat, Detokenize, Request, Tokenize, Tool
from localspec.engine.steering import CLOSING, Steering
from localspec.errors import LocalspecError
from localspec.files.metadata import Metadata
from localspec.text.calls import CallParser
from localspec.text.conversation import ChatDialect
from localspec.text.grammar import answer_grammar
from localspec.text.parts import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from localspec.text.reader import ReplyReader
from localspec.text.template import ChatTemplate
from localspec.text.thinking import Phase
from localspec.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from localspec.text.matcher import GrammarCompiler, Matcher

_TAIL_TOKENS = 16  # enough of a prompt's end to hold a tag and the white space after it


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    reader: ReplyReader
    steering: Steering
    thinking_off: bool
    one_call: bool  # the reply ends with its first whole call


class Prompter:
    """Safe to share between threads. `width` is that of the model's logits."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, context: int, width: int) -> None:
        self._tokenizer, self._context, self._width = tokenizer, context, width
        self.template = ChatTemplate(metadata, tokenizer)
        self._dialect = ChatDialect(self.template)
        # Some files make these control tokens, which are otherwise left out of a reply.
        tags = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)
        self._tags = {tokenizer.control_ids[tag]: tag.encode() for tag in tags if tag in tokenizer.control_ids}
        self._compiler: GrammarCompiler | None = None
        self._compiling = threading.Lock()

    def piece(self, token: int) -> bytes:
        """What a token adds to a reply. Logits may be wider than the vocabulary; such padding adds nothing."""
        vocabulary = self._tokenizer.vocabulary
        return self._tags.get(token) or (vocabulary.piece(token) if token < len(vocabulary) else b"")

    def prepare(self, request: Request) -> Prompt:
        chat = request.prompt if isinstance(request.prompt, Chat) else Chat(())
        tools = _callable_tools(chat)
        if chat.thinking_budget is not None and chat.thinking_budget < 0:
            raise LocalspecError(f"The thinking budget must be at least 0, not {chat.thinking_budget}.")
        grammar = partial(
            answer_grammar,
            request.schema,
            self._dialect.call_form,
            tools,
            chat.tool_choice,
            parallel=chat.parallel_calls,
        )
        bound = grammar(after_thinking=False) is not None
        if bound and (request.ignore_eos or chat.answer_start):
            raise LocalspecError(
                "A schema or a tool choice cannot be combined with ignore_eos, nor with an answer to continue."
            )
        if isinstance(request.prompt, Chat):
            ids, phase, thinking_off = self._chat_ids(chat, bound)
        else:
            ids, phase, thinking_off = self._raw_ids(request.prompt), Phase.ANSWER, False
        if not ids:
            raise LocalspecError("The prompt is empty. Give some text to continue.")
        if len(ids) >= self._context:
            raise PromptTooLongError(len(ids), self._context)

        reads_calls = bool(tools) and chat.tool_choice != "none"
        new_parser = partial(CallParser, self._dialect.call_form, tools) if reads_calls else None
        reader = ReplyReader(request.stop, phase, new_parser, calls_in_thinking=not bound and chat.parallel_calls)
        matcher = self._matcher(grammar(after_thinking=phase == Phase.THINKING))
        steering = Steering(reader, self._encode, chat.thinking_budget, matcher)
        return Prompt(ids, reader, steering, thinking_off, one_call=not chat.parallel_calls)

    def spell(self, query: Tokenize | Detokenize | Chat) -> Spelling:
        if isinstance(query, Tokenize):
            ids = self._tokenizer.encode(query.text, add_special=query.add_special, parse_special=query.parse_special)
            return Spelling(tuple(ids), pieces=self._spelled(ids))
        if isinstance(query, Detokenize):
            ids = self._raw_ids(query.ids)
            return Spelling(tuple(ids), b"".join(self._spelled(ids)).decode(errors="replace"))
        messages, variables = self._template_input(query)
        ids = self.template.encode(messages, **variables)
        ending = self._ending(ids, query, variables, bound=False)[0]
        text = self.template.render(messages, **variables) + ending + query.answer_start
        return Spelling((*ids, *self._encode(ending), *self._encode(query.answer_start, trusted=False)), text)

    def _spelled(self, ids: Sequence[int]) -> tuple[bytes, ...]:
        vocabulary = self._tokenizer.vocabulary
        pieces = {token: vocabulary.piece(token) or vocabulary.tokens[token].encode() for token in set(ids)}
        return tuple(pieces[token] for token in ids)

    def _encode(self, text: str, *, trusted: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special=False, parse_special=trusted, continues=True)

    def _raw_ids(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, add_special=True, parse_special=True)
        size = len(self._tokenizer.vocabulary)
        if len(prompt) and not 0 <= min(prompt) <= max(prompt) < size:
            raise LocalspecError(f"The prompt's token ids must be from 0 to {size - 1}.")
        return list(prompt)

    def _template_input(self, chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        variables = self._dialect.variables(chat.tools, "none" if chat.answer_start else chat.effort, chat.variables)
        return self._dialect.messages(chat.messages, chat.tools), variables

    def _chat_ids(self, chat: Chat, bound: bool) -> tuple[list[int], Phase, bool]:
        messages, variables = self._template_input(chat)
        ids = self.template.encode(messages, **variables)
        ending, phase = self._ending(ids, chat, variables, bound=bound)
        ids += self._encode(ending) + self._encode(chat.answer_start, trusted=False)
        return ids, phase, self._dialect.thinks and phase == Phase.ANSWER

    def _ending(self, ids: list[int], chat: Chat, variables: dict[str, Any], *, bound: bool) -> tuple[str, Phase]:
        """What to add to the template's prompt, and the phase in which the reply then starts."""
        if not self._dialect.thinks:
            return "", Phase.ANSWER
        wanted = variables.get("enable_thinking", True) and not chat.answer_start
        tail = b"".join(self._spelled(ids[-_TAIL_TOKENS:])).decode(errors="replace").rstrip()
        if tail.endswith(THINK_OPEN):
            return ("", Phase.THINKING) if wanted else (CLOSING, Phase.ANSWER)
        if tail.endswith(THINK_CLOSE) or chat.answer_start:
            return "", Phase.ANSWER
        if not bound:
            return "", Phase.UNDECIDED
        # A grammar would keep the model from opening its thinking, so that is done for it.
        return (
            (f"{THINK_OPEN}\n", Phase.THINKING) if wanted and self._dialect.can_switch_thinking else ("", Phase.ANSWER)
        )

    def _matcher(self, grammar: str | None) -> "Matcher | None":
        if grammar is None:
            return None
        with self._compiling:
            if self._compiler is None:
                from localspec.text.matcher import GrammarCompiler  # most runs need no grammar

                self._compiler = GrammarCompiler(self._tokenizer, self.piece, self._width)
        return self._compiler.compile(grammar)


def _callable_tools(chat: Chat) -> Sequence[Tool]:
    tools = [tool for tool in chat.tools if chat.only_tool in (None, tool.name)]
    if not tools and (chat.tool_choice == "required" or chat.only_tool is not None):
        raise LocalspecError("The tool choice asks for a tool that is not among the request's tools. Add it.")
    return tools
