"""Random matrices of every weight type."""

from gguf import GGMLQuantizationType as Type

from localspec.files.random_blocks import FLOAT_TYPES, WEIGHT_TYPES, random_weight

__all__ = ["FLOAT_TYPES", "WEIGHT_TYPES", "Type", "random_weight"]
