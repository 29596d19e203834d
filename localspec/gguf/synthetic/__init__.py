"""Seeded synthetic models for published models: their shapes, weight types and sizes, without their weights."""

from localspec.gguf.synthetic.kinds import KINDS
from localspec.gguf.synthetic.writer import write_synthetic_model

__all__ = ["KINDS", "write_synthetic_model"]
