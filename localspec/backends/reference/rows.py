"""Ops that move whole rows in and out of a pass."""

import numpy as np

from localspec.backends.reference.frame import Frame
from localspec.files.decoding import decode_rows
from localspec.program import ops


def embed(op: ops.Embed, frame: Frame) -> None:
    tokens = frame.buffers[op.tokens][frame.positions]
    known = tokens < op.entries
    frame.tensors[op.out] = frame.upload(decode_rows(op.table, np.where(known, tokens, 0)) * known[:, None])


def export(op: ops.Export, frame: Frame) -> None:
    frame.buffers[op.ring][frame.positions % op.ring_rows] = frame.tensors[op.x].cpu().numpy()
