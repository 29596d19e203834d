"""As the gguf target, but the header is always whole, and only its keys and their values change."""

import json
import struct
from contextlib import contextmanager

from fuzz.targets import gguf

IS_JSON = True


def seeds():
    return [json.dumps({model.architecture: model.keys}).encode() for model in gguf.seed_models()]


@contextmanager
def target(folder):
    models = {model.architecture: model for model in gguf.seed_models()}

    def run(data):
        changed = json.loads(data or "{}")
        for name in changed.keys() & models:
            try:
                models[name].keys = dict(changed[name]) | {"general.alignment": 32}
                header, _ = models[name].parts()
            except (KeyError, TypeError, ValueError, AttributeError, struct.error):
                continue  # no GGUF can hold these
            try_header(header)

    with gguf.target(folder) as try_header:
        yield run
