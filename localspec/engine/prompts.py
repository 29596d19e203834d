"""The text side of a request: its prompt's ids, and its reply's parser and constraints. It touches no device."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from localspec.cache.images import PromptImage
from localspec.engine.constraints import Constraints
from localspec.engine.events import PromptTooLongError, TokenizedText
from localspec.engine.images.placeholders import Placeholders, Vision
from localspec.engine.infill import infill_ids
from localspec.engine.requests import Chat, Detokenize, Infill, Query, RawPrompt, Render, Request, Tokenize, Tool
from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.text.formats.format import After, ReplyFormat
from localspec.text.formats.hermes import Hermes
from localspec.text.line_limits import LineLimits
from localspec.text.parts import THINK_CLOSE, THINK_OPEN
from localspec.text.reader import ReplyReader
from localspec.text.templates.conversation import ChatDialect
from localspec.text.templates.template import ChatTemplate
from localspec.text.thinking import Phase
from localspec.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from localspec.text.grammar.matcher import GrammarCompiler, Matcher

_TAIL_TOKENS = 16  # enough of a prompt's end to hold a tag and the white space after it


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    reader: ReplyReader
    constraints: Constraints
    thinking_off: bool
    images: Sequence[PromptImage] = ()


@dataclass(frozen=True)
class _Opening:
    """The state in which the prompt leaves the reply."""

    phase: Phase
    answer: str | None = None  # as far as it has been begun
    thought: str | None = None  # likewise
    may_think: bool = True

    @property
    def after(self) -> After:
        return "thinking" if self.phase == Phase.THINKING else "prompt" if self.answer is None else "answer"


class Prompter:
    """Safe to share between threads. `width` is that of the model's logits, and `vision` may say why it has none."""

    def __init__(
        self,
        metadata: Metadata,
        tokenizer: Tokenizer,
        context: int,
        width: int,
        template_file: str | None = None,
        vision: Vision | str = "",
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._vision, self._warn = vision, warn
        self._tokenizer, self._context, self._width = tokenizer, context, width
        self.template = ChatTemplate(metadata, tokenizer, template_file)
        self._dialect = ChatDialect(self.template)
        self._format = self._dialect.format
        self.template_caps = self._dialect.caps
        # Some files make these control tokens, which are otherwise left out of a reply.
        tags = self._format.tags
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
        bound = _needs_grammar(chat, request)
        if bound and request.ignore_eos:
            raise LocalspecError("A schema, a grammar or a tool choice cannot be combined with ignore_eos.")
        if request.grammar is not None and (request.schema is not None or (tools and chat.tool_choice != "none")):
            raise LocalspecError("A grammar cannot be combined with a schema or with tools. Leave one out.")
        if isinstance(request.prompt, Chat):
            ids, images, _, opening = self._render(chat, bound, self._context)
            is_direct = opening.phase == Phase.ANSWER or not opening.may_think
            thinking_off = self._dialect.thinks and is_direct and opening.thought is None
        else:
            ids, images, opening, thinking_off = self._raw_ids(request.prompt), [], _Opening(Phase.ANSWER), False
        if not ids:
            raise LocalspecError("The prompt is empty. Give some text to continue.")
        if len(ids) >= self._context:
            raise PromptTooLongError(len(ids), self._context)

        reader = self._reader(request, chat, tools, opening.phase)
        matcher = self._matcher(request, chat, tools, opening) if bound else None
        reader.thinking.continue_from(opening.thought or "")
        if opening.answer:
            # If the grammar cannot have written it, the grammar starts after it.
            fits = matcher is not None and matcher.begin_with(self._encode(opening.answer, trusted=False))
            is_call = opening.answer.lstrip().startswith(self._format.parser.tags)
            reader.continue_from(opening.answer, is_json=fits and not is_call)
        budget = chat.thinking_budget if opening.may_think else 0
        return Prompt(ids, reader, Constraints(reader, self._encode, budget, matcher), thinking_off, images)

    def answer(self, query: Query) -> TokenizedText:
        if isinstance(query, Tokenize):
            ids = self._tokenizer.encode(query.text, add_special=query.add_special, parse_special=query.parse_special)
            return TokenizedText(tuple(ids), pieces=self._pieces(ids))
        if isinstance(query, Detokenize):
            ids = self._raw_ids(query.ids)
            return TokenizedText(tuple(ids), b"".join(self._pieces(ids)).decode(errors="replace"))
        ids, _, text, _ = self._render(query.chat, _needs_grammar(query.chat, query), None)
        return TokenizedText(tuple(ids), text)

    def _pieces(self, ids: Sequence[int]) -> tuple[bytes, ...]:
        vocabulary = self._tokenizer.vocabulary
        pieces = {token: vocabulary.piece(token) or vocabulary.tokens[token].encode() for token in set(ids)}
        return tuple(pieces[token] for token in ids)

    def _encode(self, text: str, *, trusted: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special=False, parse_special=trusted, continues=True)

    def _raw_ids(self, prompt: Infill | RawPrompt) -> list[int]:
        """As in llama-server, a prompt gets its BOS only if it starts with text."""
        if isinstance(prompt, Infill):
            return infill_ids(prompt, self._tokenizer)
        ids: list[int] = []
        for part in [prompt] if isinstance(prompt, str) else prompt:
            if isinstance(part, str):
                ids += self._tokenizer.encode(part, add_special=not ids, parse_special=True)
            else:
                ids.append(part)
        size = len(self._tokenizer.vocabulary)
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise LocalspecError(f"The prompt's token ids must be from 0 to {size - 1}.")
        return ids

    def _begun(self, chat: Chat) -> tuple[str | None, str | None]:
        """The thinking and the answer that are to be continued. None for one that has not been opened."""
        if not self._dialect.thinks:
            return None, chat.answer_start or None
        if not chat.answer_start.startswith(THINK_OPEN):
            return chat.thinking_start or None, chat.answer_start or None
        thought, closed, answer = chat.answer_start.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        return (thought.strip() or None, answer.lstrip("\n")) if closed else (thought.lstrip("\n"), None)

    def _render(
        self, chat: Chat, bound: bool, context: int | None
    ) -> tuple[list[int], list[PromptImage], str, _Opening]:
        """The prompt's ids, its images and its text: the template's, and then whatever the reply is to continue."""
        thought, answer = self._begun(chat)
        effort = "none" if thought is None and answer is not None else chat.effort
        given = {**chat.variables} | ({} if thought is None else {"enable_thinking": True})
        variables = self._dialect.variables(chat.tools, effort, given)
        variables |= {"add_generation_prompt": chat.generation_prompt}
        placeholders = Placeholders(chat, self._vision, context, self._warn)
        messages = self._dialect.messages(placeholders.messages(self.template), chat.tools)
        ids, rendered = self.template.render(messages, **variables)
        ids, images = placeholders.expanded(ids)
        tail = b"".join(self._pieces(ids[-_TAIL_TOKENS:])).decode(errors="replace").rstrip()
        form, tags = self._format, self._format.thinking
        is_open = tags is not None and tail.endswith(tags.open)
        wanted = variables.get("enable_thinking", True) and answer is None
        # A grammar would keep the model from opening its thinking, so that is done for it.
        can_open = tags is not None and chat.generation_prompt and not (is_open or form.has_closed_thinking(tail))
        opens = can_open and (thought is not None or (bound and wanted and form.is_sure_to_think))
        if (is_open or opens) and wanted:
            phase = Phase.THINKING
        elif answer is None and (form.answer_open or (can_open and not bound)):  # a header is read under a grammar too
            phase = Phase.UNDECIDED
        else:
            phase = Phase.ANSWER
        pieces = [  # (text, whether its control tokens are parsed)
            (tags.opening if tags and opens else "", True),
            (thought or "", False),
            (tags.closing if tags and (is_open or opens) and not wanted else "", True),
            ("" if answer is None else form.answer_open, True),
            (answer or "", False),
        ]
        ids += (token for text, trusted in pieces for token in self._encode(text, trusted=trusted))
        return ids, images, rendered + "".join(text for text, _ in pieces), _Opening(phase, answer, thought, wanted)

    def _format_of(self, request: Request) -> ReplyFormat:
        """A raw prompt's reply is plain text, as that of a model with no template is."""
        return self._format if isinstance(request.prompt, Chat) else Hermes("")

    def _reader(self, request: Request, chat: Chat, tools: Sequence[Tool], phase: Phase) -> ReplyReader:
        new_reader = partial(
            ReplyReader,
            request.stop,
            phase,
            new_splitter=self._format_of(request).new_splitter,
            is_bound=request.schema is not None or request.grammar is not None,
            schema=request.schema,
        )
        if not tools or chat.tool_choice == "none":
            return new_reader(lines=LineLimits(request.min_indent, request.max_seconds))
        held = [replace(tool, strict=True) for tool in tools] if chat.tool_choice == "required" else tools
        return new_reader(
            partial(self._format.parser, tools),
            new_strict_parser=partial(self._format.parser, held),
            one_call=not chat.parallel_calls,
        )

    def _matcher(self, request: Request, chat: Chat, tools: Sequence[Tool], opening: _Opening) -> "Matcher":
        # Most runs need no grammar, and these are slow to import.
        from localspec.text.grammar.answer import answer_grammar
        from localspec.text.grammar.gbnf import gbnf_grammar
        from localspec.text.grammar.matcher import GrammarCompiler

        form = self._format_of(request)
        after = opening.after
        if request.grammar is not None:
            grammar = gbnf_grammar(request.grammar, "" if after == "answer" else form.lead_to_answer(after))
        else:
            parallel = chat.parallel_calls
            grammar = answer_grammar(request.schema, form, tools, chat.tool_choice, parallel=parallel, after=after)
        with self._compiling:
            self._compiler = self._compiler or GrammarCompiler(self._tokenizer, self.piece, self._width)
        return self._compiler.compile(grammar)


def _needs_grammar(chat: Chat, request: Request | Render) -> bool:
    constrained = (tool.strict or chat.tool_choice != "auto" for tool in _callable_tools(chat))
    return request.schema is not None or request.grammar is not None or any(constrained)


def _callable_tools(chat: Chat) -> Sequence[Tool]:
    tools = [tool for tool in chat.tools if chat.only_tool in (None, tool.name)]
    if not tools and (chat.tool_choice == "required" or chat.only_tool is not None):
        raise LocalspecError("The tool choice asks for a tool that is not among the request's tools. Add it.")
    return tools
