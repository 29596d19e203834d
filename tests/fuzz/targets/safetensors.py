"""A safetensors file: its table, and each tensor that the table offers."""

from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save

from localspec.gguf.convert.safetensors import open_tensors


def seeds():
    return [save({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float16)}, {"format": "pt"})]


@contextmanager
def target(folder):
    def run(data):
        (folder / "model.safetensors").write_bytes(data)
        for tensor in open_tensors(folder).values():
            if 1 <= len(tensor.shape) <= 3 and all(tensor.shape):  # conversion asks for no other shape
                assert tensor.read(0, tensor.shape[0]).shape == tensor.shape

    yield run
