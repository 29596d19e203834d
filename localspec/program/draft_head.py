"""A 3-bit copy of an output head, from which a drafter learns where to look in the real one."""

from dataclasses import dataclass, field, replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from localspec.gguf.reader import GgufTensor
from localspec.program.operands import DRAFT_HEAD_PICKS, PANEL_ROWS, Matrix, row_bytes

_TYPE = GGMLQuantizationType.Q3_K
_FEWEST_OUTPUTS = 8 * DRAFT_HEAD_PICKS * PANEL_ROWS  # so that at most an eighth of the head is read as well
_FEWEST_BITS = 5  # of a weight


@dataclass(frozen=True, eq=False)
class DraftHead(GgufTensor):
    """It has no data: a device rounds the original as it loads it."""

    original: GgufTensor = field(kw_only=True)

    @classmethod
    def of(cls, tensor: GgufTensor) -> "DraftHead":
        return cls(f"draft head of {tensor.name}", _TYPE, tensor.shape, np.empty(0, np.uint8), original=tensor)


def draft_head_of(head: Matrix) -> Matrix | None:
    """None where one would save too little, or where the kernels' panels do not fit."""
    outputs, inputs = head.weight.shape
    fits = not (inputs % GGML_QUANT_SIZES[_TYPE][0] or outputs % PANEL_ROWS) and head.bias is None
    if not fits or outputs < _FEWEST_OUTPUTS or 8 * row_bytes(head.type, inputs) < _FEWEST_BITS * inputs:
        return None
    return replace(head, weight=DraftHead.of(head.weight))
