"""Each workload takes a Bench and a size, and gives the function that does the work once, with cold caches."""

import json
import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from server.scripted import xml_call
from server.synthetic import TEMPLATE

from localspec.cache.kv_cache import KVCache
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.conversations.export import as_markdown
from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.store import Saved
from localspec.engine.prompts import Prompter
from localspec.gguf.metadata import Metadata
from localspec.gguf.synthetic.vocabulary import tokenizer_keys
from localspec.program.cache_layout import CacheLayout
from localspec.server.body import parse_json
from localspec.server.protocols.chat import ChatCompletion
from localspec.server.protocols.messages import Messages
from localspec.server.protocols.responses import Responses
from localspec.speculation.lookup import Lookup
from localspec.text.parts import Tool
from localspec.text.reader import ReplyReader
from localspec.text.templates import sandbox, sandbox_process
from localspec.text.templates.template import ChatTemplate
from localspec.text.thinking import Phase
from localspec.text.tokenizer.tokenizer import Tokenizer
from localspec.text.tool_calls.xml_calls import XmlCallParser
from localspec.tui.rendering.look import Look
from localspec.tui.widgets.blocks import ReplyBlock

_WORDS = ("the", "file", "holds", "a", "list", "of", "rivers", "and", "their", "lengths", "by", "name")


@dataclass(frozen=True)
class Bench:
    metadata: Metadata
    tokenizer: Tokenizer
    prompter: Prompter

    def prepared(self, api, body):
        """From a request's bytes to its prompt's ids and its grammar."""
        data = json.dumps(body).encode()

        def work():
            self.prompter.template = ChatTemplate(self.metadata, self.tokenizer)
            request, _ = api.model_validate(parse_json(data)).translate()
            return self.prompter.prepare(request)

        return work


@contextmanager
def bench(vocabulary):
    """Templates are rendered in this process, with no limit on their time, so that their work is counted."""
    metadata = Metadata(Path(), tokenizer_keys(vocabulary, with_mask=False) | {"tokenizer.chat_template": TEMPLATE})
    tokenizer = Tokenizer(metadata)
    with (
        patch.object(sandbox, "CPU_SECONDS", 0),
        patch.object(sandbox.SandboxedTemplate, "_exchange", lambda _, request: sandbox_process._answer(request)),
    ):
        yield Bench(metadata, tokenizer, Prompter(metadata, tokenizer, 1 << 30, vocabulary))


def _text(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def _asked(text="Go on."):
    return {"role": "user", "content": text}


def _tool(number, parameters):
    """Every other parameter has a type of its own among the definitions."""
    entry = {"type": "object", "properties": {"line": {"type": "integer"}, "text": {"type": "string"}}}
    properties = {
        f"p{index}": {"$ref": f"#/$defs/d{index}"} if index % 2 else {"type": "string", "description": _text(9)}
        for index in range(parameters)
    }
    schema = {"properties": properties, "$defs": {f"d{index}": entry for index in range(1, parameters, 2)}}
    return {"function": {"name": f"tool_{number}", "description": _text(60, number), "parameters": schema}}


def prompt(bench, words):
    return bench.prepared(ChatCompletion, {"messages": [_asked(_text(words))]})


def chat_history(bench, turns):
    messages = [_asked()]
    for turn in range(turns):
        call = {"function": {"name": "read", "arguments": json.dumps({"path": _text(2, turn)})}}
        messages.append({"role": "assistant", "reasoning_content": _text(40, turn), "tool_calls": [call]})
        messages.append({"role": "tool", "content": _text(200, turn)})
    return bench.prepared(ChatCompletion, {"messages": messages})


def responses_history(bench, turns):
    items = [_asked()]
    for turn in range(turns):
        items.append({"type": "reasoning", "summary": [{"text": _text(40, turn)}]})
        items.append({"type": "function_call", "name": "read", "arguments": json.dumps({"path": _text(2, turn)})})
        items.append({"type": "function_call_output", "output": _text(200, turn)})
    return bench.prepared(Responses, {"input": items})


def messages_history(bench, turns):
    messages = [_asked()]
    for turn in range(turns):
        call = {"type": "tool_use", "name": "read", "input": {"path": _text(2, turn)}}
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": _text(40, turn)}, call]})
        messages.append(_asked([{"type": "tool_result", "content": _text(200, turn)}]))
    return bench.prepared(Messages, {"messages": messages})


def tools(bench, count, choice="auto"):
    body = {"messages": [_asked()], "tools": [_tool(number, 6) for number in range(count)], "tool_choice": choice}
    return bench.prepared(ChatCompletion, body)


def parameters(bench, count):
    return bench.prepared(
        ChatCompletion, {"messages": [_asked()], "tools": [_tool(0, count)], "tool_choice": "required"}
    )


def call(_, lines, phase=Phase.ANSWER):
    """A text and a list of as many lines, read in pieces of a token's length."""
    tool = Tool("write", "", {"properties": {"text": {"type": "string"}, "edits": {"type": "array"}}})
    texts = [_text(8, line) for line in range(lines)]
    reply = xml_call("write", text="\n".join(texts), edits=json.dumps(texts)).encode()

    def work():
        reader = ReplyReader(["END"], phase, partial(XmlCallParser, [tool]))
        parts = [part for at in range(0, len(reply), 4) for part in reader.push(reply[at : at + 4])[1]]
        assert (parts + reader.finish(cut_off=False)[1])[-1].kind == "call_end"

    return work


def switching(_, tokens):
    """Four conversations that each fill the device take turns, and the host has room for two."""
    layout = CacheLayout(tokens)
    layout.add_layer(1, 16)
    conversations = [[number] * tokens for number in (1, 2, 3, 2, 4, 1)]

    def work():
        cache = KVCache(layout, 2 * layout.pages * layout.page_bytes)
        for sequence in map(CachedSequence, conversations):
            cache.allocate(sequence)
            for end in range(sequence.cursor.num_computed + 512, tokens + 1, 512):
                cache.reserve(sequence, end)
                sequence.cursor = sequence.draft_cursors["mtp"] = Cursor(end, end)
                if end % 2048 == 0:
                    cache.checkpoint(sequence)
            cache.free(sequence)

    return work


def lookup(_, tokens):
    rng = random.Random(0)
    sequence, reply = rng.choices(range(100_000), k=tokens), rng.choices(range(100_000), k=256)

    def work():
        drafter, cached = Lookup(), CachedSequence(sequence)
        estimator, cached.draft_cursors[drafter.name] = drafter.new_estimator(), drafter.new_cursor(cached, 0)
        for token in reply:
            estimator.offer(cached, 7)
            estimator.observe(cached, [token], None, 0, 1)

    return work


def saved_chat(_, turns):
    saved = Saved(Conversation(turns=[Turn(Question(_text(20, n)), Reply(_text(300, n))) for n in range(turns)]))
    saved.write_copy()
    return lambda: as_markdown(Saved.open(saved.path).conversation)


def drawing(_, paragraphs):
    """A frame for each paragraph or block of code, as a reply streams."""
    pieces = [f"{_text(40, n)}\n\n" if n % 4 else f"```\n{_text(8, n)}\n```\n\n" for n in range(paragraphs)]

    def work():
        block, look = ReplyBlock(Reply()), Look()
        for piece in pieces:
            block.reply.answer += piece
            for section in block.sections(look)[-8:]:  # those in view
                section.lines(look)

    return work


# What each does, its usual size, and the function.
WORKLOADS = {
    "A prompt, in words": (10_000, prompt),
    "A history of chat completions, in tool calls": (50, chat_history),
    "A history of Responses, in tool calls": (50, responses_history),
    "A history of Messages, in tool calls": (50, messages_history),
    "Tools, in number": (30, tools),
    "Tools under a grammar, in number": (30, partial(tools, choice="required")),
    "One tool under a grammar, in parameters": (20, parameters),
    "Reading a call, in lines": (100, call),
    "Reading a call inside the thinking, in lines": (100, partial(call, phase=Phase.THINKING)),
    "Six switches of conversation, in tokens": (24_576, switching),
    "256 rounds of lookup, in tokens before them": (24_576, lookup),
    "Opening and exporting a chat, in turns": (20, saved_chat),
    "Drawing a reply, in paragraphs": (20, drawing),
}
