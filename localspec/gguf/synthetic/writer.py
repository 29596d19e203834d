"""Writes a synthetic model, sparse or filled."""

import os
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType

from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output
from localspec.gguf import rotations
from localspec.gguf.convert.vision import Tower
from localspec.gguf.reader import open_gguf
from localspec.gguf.synthetic.filling import Filler
from localspec.gguf.synthetic.kinds import KINDS
from localspec.gguf.synthetic.shapes import DFlash2
from localspec.gguf.synthetic.vocabulary import tokenizer_keys
from localspec.gguf.writer import padding, require_replaceable, stored_bytes, write_header

_VERSION = 3  # raise it when a kind's bytes change, as figures measured on the old file then no longer compare
_VERSION_KEY = "localspec.stand_in_version"


def write_synthetic_model(path: Path, kind: str, *, random: bool = False) -> None:
    """The matrices are holes that read as zeros, or with `random` valid blocks. The same call gives the same bytes."""
    if kind not in KINDS:
        raise LocalspecError(f"There is no synthetic model called {kind!r}. Choose one of {', '.join(KINDS)}.")
    model, mix = KINDS[kind]
    rng, shapes = np.random.default_rng(0), model.shapes()
    tensors = [(name, shapes[name], tensor_type) for name, tensor_type in mix.assign(shapes, rng).items()]
    sizes = [stored_bytes(shape, tensor_type) for _, shape, tensor_type in tensors]
    data_bytes = sum(size + len(padding(size)) for size in sizes)
    keys = {
        "general.name": f"{kind} synthetic",
        "general.quantization_version": GGML_QUANT_VERSION,
        _VERSION_KEY: _VERSION,
    }
    keys |= {f"{model.architecture}.{key}": value for key, value in model.keys().items()}
    if any(".paro_" in name for name in shapes):
        keys[rotations.VERSION_KEY] = rotations.VERSION
    if not isinstance(model, Tower):
        keys |= tokenizer_keys(model.vocabulary, with_mask=isinstance(model, DFlash2))

    with atomic_output(path, data_bytes if random else 0) as temporary:
        _require_no_real_model(path)
        write_header(temporary, model.architecture, keys, tensors)
        with temporary.open("r+b") as file:
            file.write(padding(file.seek(0, os.SEEK_END)))
            filler = Filler(rng)
            for (name, shape, tensor_type), size in zip(tensors, sizes, strict=True):
                if random or tensor_type == GGMLQuantizationType.F32:
                    file.writelines(filler.chunks(name, shape, tensor_type))
                else:
                    file.seek(size, os.SEEK_CUR)
                file.seek(len(padding(size)), os.SEEK_CUR)
            file.truncate()


def _require_no_real_model(path: Path) -> None:
    """A synthetic model is named much like the download that it imitates."""
    require_replaceable(path)
    if path.exists() and path.stat().st_size and not open_gguf(path).metadata.integer(_VERSION_KEY, 0):
        raise LocalspecError(f"{path} is a model and not a synthetic one. Choose another name for the output.")
