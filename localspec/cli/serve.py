"""localspec serve"""

import logging
import os
from dataclasses import replace

from localspec.cli.options import OptionsFor, engine_options, for_serving, option_group
from localspec.cli.output import note
from localspec.cli.progress import ProgressDisplay
from localspec.cli.reply_options import reply_options, server_defaults, thinking_options
from localspec.cli.server_options import ServedModel, server_options
from localspec.engine.requests import Chat, EngineOptions, Request
from localspec.server.settings import Settings


class _Log(logging.Handler):
    """Standard error, shared with the progress bar. The journal adds the time."""

    def __init__(self, display: ProgressDisplay) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._display.clear()
            note(self.format(record))
        except OSError:  # a closed terminal or a full disk must not fail a request
            self.handleError(record)


@option_group("reply", reply_options)
@option_group("thinking", thinking_options)
@option_group("options_for", engine_options)
def served_options(
    model: ServedModel = None, *, options_for: OptionsFor, reply: Request, thinking: Chat
) -> EngineOptions:
    from localspec.hub.catalogue import load_catalogue

    if theirs := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        note(f"Warning: localspec does not read {', '.join(theirs)}. Give such settings as flags.")
    options = options_for(load_catalogue().default if model is None else model)
    return replace(for_serving(options), long_lived=True, defaults=server_defaults(reply, thinking))


@option_group("options", served_options)
@option_group("settings", server_options)
def serve(*, options: EngineOptions, settings: Settings) -> None:
    """Serve OpenAI's and Anthropic's APIs to agents and other programs.

    It also takes llama-server's flags, such as -m, -hf and --spec-type. Those for a reply are the requests' defaults.
    """
    from localspec.cache.disk.folder import expire_hourly
    from localspec.server import lifetime
    from localspec.service.card import require_card

    expire_hourly()
    with ProgressDisplay() as display:
        logging.basicConfig(format="%(message)s", handlers=[_Log(display)])
        logging.getLogger("localspec").setLevel(logging.INFO)
        lifetime.serve(options, settings, display, require_card)
