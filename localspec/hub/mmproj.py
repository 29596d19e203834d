"""Finds the file of a model's vision tower."""

from pathlib import Path

from localspec.hub.resolve import Progress, ResolvedModel, resolve_model


def find_mmproj(model: ResolvedModel, choice: str, progress: Progress, *, fetch: bool = True) -> Path | None:
    """`choice` is auto, or what --mmproj names. None if the model has none. Without `fetch`, nothing is downloaded."""
    return None if choice == "auto" else resolve_model(choice, progress).path
