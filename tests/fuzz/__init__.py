"""Fuzz targets for the parsers that localspec has written itself. See `make fuzz`.

A target is a module with `seeds()`, which gives valid inputs, and `target(folder)`, a context manager that gives the
function to try an input with. That function raises nothing but the LocalspecError of a refusal. A target whose input is
JSON says so with `IS_JSON`, and its inputs are mutated as trees.
"""

TARGETS = (
    "gguf",
    "metadata",
    "models",
    "gpu_models",
    "towers",
    "images",
    "safetensors",
    "sentencepiece",
    "checkpoint",
    "replies",
    "requests",
    "conversations",
    "documents",
    "files",
    "notations",
    "paths",
    "answers",
    "assembly",
)
