"""localspec run"""

import sys
from dataclasses import asdict, replace
from typing import Annotated

from typer import Argument, Option

from localspec.cli.completion import Model
from localspec.cli.options import Json, OptionsFor, System, engine_options, option_group, reply_options
from localspec.cli.output import note, write, write_json
from localspec.cli.progress import ProgressDisplay
from localspec.engine.events import Finished, Progress, Round
from localspec.engine.requests import Chat, Request
from localspec.errors import LocalspecError
from localspec.tui.wording import describe_acceptance

_JSON_FIELDS = ("text", "prompt_ids", "ids", "logprobs", "finish_reason", "timings")


@option_group("options_for", engine_options)
@option_group("settings", reply_options)
def run(
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="- is standard input.")] = "-",
    *,
    system: System = None,
    raw: Annotated[bool, Option("--raw", help="Use no chat template, and parse the prompt's special tokens.")] = False,
    json: Json = False,
    settings: Request,
    options_for: OptionsFor,
) -> None:
    """Print one reply.

    A pipe gets the plain text alone. Progress and the figures go to standard error.
    """
    request = replace(settings, prompt=_build_prompt(prompt, system, raw))

    from localspec.engine.engine import Engine

    with ProgressDisplay() as display, Engine(options_for(model), display) as engine:
        display.clear()
        for warning in engine.info.warnings:
            note(f"Warning: {warning}")
        for event in engine.generate(request):
            if isinstance(event, Progress):
                display(event)
                continue
            display.clear()
            if isinstance(event, Finished):
                _conclude(event, json)
            elif isinstance(event, Round) and not json:
                write(event.text)


def _build_prompt(argument: str, system: str | None, raw: bool) -> Chat | str:
    if raw and system is not None:
        raise LocalspecError("--system needs the chat template, which --raw turns off. Drop one of them.")
    text = _read_standard_input() if argument == "-" else argument
    if not text:
        raise LocalspecError("The prompt is empty. Give it after the model's name, or on standard input.")
    try:
        (text + (system or "")).encode()
    except UnicodeEncodeError:
        raise LocalspecError("The prompt is not UTF-8 text. Convert it first, with iconv for example.") from None
    if raw:
        return text
    opening = [] if system is None else [{"role": "system", "content": system}]
    return Chat([*opening, {"role": "user", "content": text}])


def _read_standard_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape")


def _conclude(reply: Finished, json: bool) -> None:
    if json:
        write_json({field: value for field, value in asdict(reply).items() if field in _JSON_FIELDS})
    elif not reply.text.endswith("\n"):
        write("\n")
    timings = reply.timings
    parts = [f"{timings.predicted_n} tokens", f"{timings.predicted_per_second:.1f} tok/s"]
    if timings.draft_n:
        parts.append(f"acceptance {describe_acceptance(timings.draft_n_accepted, timings.draft_n)}")
        parts.append(f"{timings.predicted_n / timings.rounds:.2f} tokens a round")
    if reply.finish_reason == "length":
        parts.append("cut off by -n or -c")
    note(", ".join(parts))
