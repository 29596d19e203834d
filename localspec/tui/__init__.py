"""The terminal chat."""

import os

# Textual reads this when it is imported. At its own 60 frames a second, a key can wait for two of them to pass.
os.environ.setdefault("TEXTUAL_FPS", "500")
