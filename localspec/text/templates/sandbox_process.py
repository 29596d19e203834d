"""The program that renders a chat template, run by `sandbox.py` in a process of its own.

Jinja's sandbox keeps a template from Python's internals, but not from using up time or memory, and one long
operation in C cannot be interrupted. The operating system enforces those limits on this process instead.

Each message is the JSON object {"source", "variables", "cpu_seconds"}. Its answer is {"text"}, {"refused"} (the
template called raise_exception) or {"failed"}. Running out of time ends the process with SIGPROF.
"""

import functools
import json
import resource
import signal
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from localspec.process import Channel

MEMORY_BYTES = 1 << 30
# A prompt may be this much longer than the template and its variables together.
GROWTH_FACTOR = 8
GROWTH_CHARACTERS = 1 << 20

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _RefusalError(Exception):
    """The template's own objection to its input."""


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. In a prompt it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what a template does, and Jinja finds a key only after an exception.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        # Jinja would print an internal as empty text. Methods that mutate stay lazy, because `schema.update` may
        # be an honest test for a key of that name.
        if jinja2.sandbox.modifies_known_mutable(obj, attribute):
            return super().unsafe_undefined(obj, attribute)
        raise jinja2.exceptions.SecurityError(f"it reaches for the Python internal {attribute!r}")


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Templates expect these parameters in this order, and none of the HTML escaping of Jinja's own filter."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=1)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


def _answer(message: bytes) -> dict[str, str]:
    try:
        request = json.loads(message)
        # Processor time, so that a busy machine fails no honest template.
        signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])
        text = _compile(request["source"]).render(request["variables"])
        if len(text) > GROWTH_FACTOR * len(message) + GROWTH_CHARACTERS:
            return {"failed": f"it wrote {len(text):,} characters, far more than it was given"}
        return {"text": text}
    except _RefusalError as refusal:
        return {"refused": _one_line(refusal)}
    except MemoryError:
        return {"failed": f"it needs more than {MEMORY_BYTES >> 20} MiB of memory"}
    except jinja2.TemplateSyntaxError as error:
        return {"failed": f"line {error.lineno} is not valid Jinja: {_one_line(error.message)}"}
    except Exception as error:  # a template can cause any exception
        return {"failed": _one_line(error) or type(error).__name__}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _one_line(message: object) -> str:
    return " ".join(str(message)[:300].encode(errors="replace").decode().split()).rstrip(".")


def serve(channel: Channel) -> NoReturn:
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    memory = MEMORY_BYTES if ceiling == resource.RLIM_INFINITY else min(MEMORY_BYTES, ceiling)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    # An ignored or blocked signal is inherited from the parent, and would lift the time limit.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    while True:
        channel.send_bytes(json.dumps(_answer(channel.receive_bytes())).encode())
