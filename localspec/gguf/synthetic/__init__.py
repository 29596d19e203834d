"""Seeded stand-ins for published models: their shapes, weight types and sizes, without their weights."""

from localspec.gguf.synthetic.kinds import KINDS
from localspec.gguf.synthetic.writer import write_stand_in

__all__ = ["KINDS", "write_stand_in"]
