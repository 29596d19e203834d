"""PYTHONPATH=tests python -m goldens [BACKEND...]"""

import os
import sys
import tempfile
from pathlib import Path

from goldens.cases import BACKENDS, record

if unknown := set(sys.argv[1:]) - set(BACKENDS):
    sys.exit(f"There is no back end called {min(unknown)!r}. Choose from {', '.join(BACKENDS)}.")
with tempfile.TemporaryDirectory() as folder:
    # As in the tests, the user's own settings and measurements play no part.
    os.environ.update({f"XDG_{kind}_HOME": f"{folder}/{kind}" for kind in ("CONFIG", "DATA", "CACHE")})
    for backend in sys.argv[1:] or BACKENDS:
        record(backend, Path(folder))
        print(f"Recorded {backend}")
