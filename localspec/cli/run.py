"""localspec run"""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from localspec.cli.completion import Model
from localspec.cli.options import Json, OptionsFor, System, engine_options, option_group
from localspec.cli.output import note, write, write_json
from localspec.cli.piped import PipedInput
from localspec.cli.progress import ProgressDisplay
from localspec.cli.reply_options import format_options, reply_options, thinking_options
from localspec.conversations.images import read_image
from localspec.engine.events import Event, Finished, Progress, Round
from localspec.engine.requests import MAX_IMAGES, Chat, Image, Request
from localspec.errors import LocalspecError
from localspec.files.disk import read_error
from localspec.text.parts import Schema
from localspec.tui.wording import describe_acceptance

_JSON_FIELDS = ("prompt_ids", "ids", "logprobs", "finish_reason", "timings")
_PROMPT_HELP = "What is piped in goes before it. Add - to wait for standard input however long it takes."
_IMAGE_HELP = "A PNG, JPEG, WebP or GIF, which goes before the prompt; - is standard input. May be repeated."
_HOW_TO_WAIT = "To wait for it, add - after the prompt."


@option_group("options_for", engine_options)
@option_group("settings", reply_options)
@option_group("thinking", thinking_options)
@option_group("answer_format", format_options)
def run(
    model: Model,
    prompt: Annotated[list[str] | None, Argument(metavar="PROMPT", help=_PROMPT_HELP)] = None,
    *,
    image_files: Annotated[list[str] | None, Option("--image", metavar="FILE", help=_IMAGE_HELP)] = None,
    system: System = None,
    raw: Annotated[bool, Option("--raw", help="Use no chat template, and parse the prompt's special tokens.")] = False,
    json: Json = False,
    settings: Request,
    thinking: Chat,
    answer_format: tuple[Schema | None, str | None],
    options_for: OptionsFor,
) -> None:
    """Print one reply.

    A pipe gets the answer's plain text alone. Thinking, progress and the figures go to standard error.
    """
    if raw and system is not None:
        raise LocalspecError("--system needs the chat template, which --raw turns off. Drop one of them.")
    if raw and (thinking != Chat(()) or options_for(model).chat_template_file):
        raise LocalspecError("Options for thinking or a template need the chat template, which --raw turns off.")
    settings = replace(settings, schema=answer_format[0], grammar=answer_format[1])
    words = prompt or ["-"]
    texts = [word for word in words if word != "-"]
    if len(texts) > 1:
        raise BadParameter("It must be one argument. Put it in quotes.", param_hint="PROMPT")
    argument, options, image_files = "".join(texts), options_for(model), image_files or []
    if image_files:
        if raw:
            raise LocalspecError("--image needs the chat template, which --raw turns off. Drop one of them.")
        if options.mmproj == "none":
            raise LocalspecError("--image needs the vision tower, which --no-mmproj leaves out. Drop one of them.")
        options = replace(options, mmproj=options.mmproj or "auto")
    images, took_input = _read_images(image_files, input_is_prompt="-" in words)
    piped = None if took_input else PipedInput.open()

    def build(source: PipedInput | None) -> Request:
        text = _join(source, argument, raw) if source else argument
        return replace(settings, prompt=_build_prompt(text, images, system, None if raw else thinking))

    # A producer is waited for before the load, as it may be another model that needs the card.
    pending = piped if piped and "-" not in words and not piped.wait_for_producer() else None
    request = None if pending else build(piped)

    from localspec.engine.engine import Engine

    with ProgressDisplay() as display, Engine(options, display) as engine:
        display.clear()
        engine.warn = lambda warning: note(f"Warning: {warning}")
        for warning in engine.info.warnings:
            engine.warn(warning)
        if pending and pending.wait_out_patience():
            request, pending = build(pending), None
        elif pending:
            note(f"Warning: Standard input is open but silent, so it is left out. {_HOW_TO_WAIT}")
        reply = _show(engine.generate(request or build(None)), display, json)
    if reply.finish_reason == "length" and answer_format != (None, None):  # a script would go on with half of it
        raise LocalspecError("The answer was cut off, so it does not obey its format. Raise -n or -c.")
    if pending and pending.has_text():
        raise LocalspecError(f"Standard input came too late, so the reply was made without it. {_HOW_TO_WAIT}")


def _read_images(names: Sequence[str], *, input_is_prompt: bool) -> tuple[list[Image], bool]:
    """And whether one was standard input."""
    if not names:
        return [], False
    from localspec.conversations.attachments import typed_path

    if len(names) > MAX_IMAGES:
        raise LocalspecError(f"--image is given {len(names):,} times, and the most is {MAX_IMAGES}. Leave some out.")
    paths = [None if name == "-" or _is_input(path := typed_path(name)) else path for name in names]
    if paths.count(None) + input_is_prompt > 1:
        raise LocalspecError("Standard input holds one image or the prompt. Give the prompt after the model's name.")
    if None in paths and (not sys.stdin or sys.stdin.isatty()):
        raise LocalspecError("No image is piped in. Pipe one, or give --image its path.")
    return [*map(_read_image, paths)], None in paths


def _is_input(path: Path) -> bool:
    """As /dev/stdin is."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(0))
    return False


def _read_image(path: Path | None) -> Image:
    name = str(path or "on standard input")
    try:
        with path.open("rb") if path else open(0, "rb", closefd=False) as file:
            return Image(read_image(file, name)[0], name=name)
    except OSError as error:
        raise read_error(path or Path("/dev/stdin"), error) from None


def _join(source: PipedInput, argument: str, raw: bool) -> str:
    text = source.read()
    if not argument:
        return text
    if not (text if raw else text.strip()):
        if source.is_pipe:
            note("Standard input was empty, so the prompt stands alone.")
        return argument
    _require_text(text)
    note(f"Standard input ({len(text):,} characters) goes before the prompt.")
    return text + argument if raw else text.rstrip("\r\n") + "\n\n" + argument


def _require_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LocalspecError("The prompt is not UTF-8 text. Convert it first, with iconv for example.") from None


def _build_prompt(text: str, images: Sequence[Image], system: str | None, chat: Chat | None) -> Chat | str:
    if not text:
        raise LocalspecError("The prompt is empty. Give it after the model's name, or on standard input.")
    _require_text(text + (system or ""))
    if chat is None:
        return text
    opening = [] if system is None else [{"role": "system", "content": system}]
    return replace(chat, messages=[*opening, {"role": "user", "content": [*images, text] if images else text}])


def _show(events: Iterable[Event], display: ProgressDisplay, json: bool) -> Finished:
    mid_thought = False  # the thinking's last line on standard error is open
    try:
        for event in events:
            if isinstance(event, Progress):
                display(event)
                continue
            display.clear()
            if isinstance(event, Finished):
                reply = event
            elif isinstance(event, Round) and not json:
                for part in event.parts:
                    if part.kind == "thinking":
                        note(part.text, end="")
                    else:
                        if mid_thought:
                            note("\n")
                        write(part.text)
                    mid_thought = part.kind == "thinking"
    finally:
        if mid_thought:
            note("")
    _conclude(reply, json)
    return reply


def _conclude(reply: Finished, json: bool) -> None:
    thinking = "".join(part.text for part in reply.parts if part.kind == "thinking")
    answer = "".join(part.text for part in reply.parts if part.kind != "thinking")
    if json:
        fields = {field: value for field, value in asdict(reply).items() if field in _JSON_FIELDS}
        write_json({"text": answer, "reasoning_content": thinking} | fields)
    elif not answer.endswith("\n"):
        write("\n")
    timings = reply.timings
    parts = [f"{timings.predicted_n} tokens", f"{timings.predicted_per_second:.1f} tok/s"]
    if timings.draft_n:
        parts.append(f"acceptance {describe_acceptance(timings.draft_n_accepted, timings.draft_n)}")
        parts.append(f"{timings.predicted_n / timings.rounds:.2f} tokens a round")
    if reply.finish_reason == "length" and not reply.violation:
        parts.append("cut off by -n or -c" + (" before any answer" if reply.thinking_n and not answer else ""))
    note(", ".join(parts))
    if reply.violation:
        raise LocalspecError(f"The answer does not obey the schema: {reply.violation}.")
