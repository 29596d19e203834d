"""Pairs the calls of a conversation with their results, for templates that go by position."""

from collections.abc import Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
PLACEHOLDER_QUESTION = "Continue."


class Exchange(NamedTuple):
    call: dict[str, Any]
    result: Message | None


def with_exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Exchange]]]:
    """Each message but the results, with its calls in their order. A result of no call becomes a user's message."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] != "tool":
            groups.append((message, []))
        elif groups:
            groups[-1][1].append(message)
        else:
            groups.append((result_as_text(message), []))
    for message, results in groups:
        calls = message.get("tool_calls", [])
        unanswered: dict[str, list[int]] = {}
        for at, call in reversed(list(enumerate(calls))):
            unanswered.setdefault(call["id"], []).append(at)
        answers, unnamed = {}, []
        for result in results:
            if places := unanswered.get(result.get("tool_call_id", "")):
                answers[places.pop()] = result
            else:
                unnamed.append(result)
        rest = iter(unnamed)  # they answer the remaining calls in order
        yield message, [Exchange(call, answers.get(at) or next(rest, None)) for at, call in enumerate(calls)]
        yield from ((result_as_text(result), []) for result in rest)


def result_as_text(result: Message) -> Message:
    return {"role": "user", "content": f"{RESULT_OPEN}\n{result['content']}\n{RESULT_CLOSE}"}
