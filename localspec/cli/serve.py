"""localspec serve"""

import logging

from localspec.cli.options import OptionsFor, engine_options, for_serving, option_group
from localspec.cli.output import note
from localspec.cli.progress import ProgressDisplay
from localspec.cli.server_options import ServedModel, server_options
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


@option_group("options_for", engine_options)
@option_group("settings", server_options)
def serve(model: ServedModel = None, *, settings: Settings, options_for: OptionsFor) -> None:
    """Serve OpenAI's and Anthropic's APIs to agents and other programs."""
    from localspec.hub.catalogue import load_catalogue
    from localspec.server import lifetime
    from localspec.service.card import require_card

    options = for_serving(options_for(load_catalogue().default if model is None else model))
    with ProgressDisplay() as display:
        logging.basicConfig(format="%(message)s", handlers=[_Log(display)])
        logging.getLogger("localspec").setLevel(logging.INFO)
        lifetime.serve(options, settings, display, require_card)
