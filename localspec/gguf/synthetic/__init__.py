"""Synthetic models: a published model's shapes, weight types and size, with zeros or seeded random weights."""

from localspec.gguf.synthetic.kinds import KINDS
from localspec.gguf.synthetic.writer import write_synthetic_model

__all__ = ["KINDS", "write_synthetic_model"]
