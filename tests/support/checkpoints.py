"""Edits to a saved checkpoint."""

import json

from safetensors.numpy import load_file, save_file

from localspec.gguf.convert.writer import convert_checkpoint
from localspec.gguf.reader import open_gguf


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def convert(folder, weight_type="F32"):
    output = folder.parent / "out" / "model.gguf"
    convert_checkpoint(folder, output, weight_type)
    return open_gguf(output)


def weight_bytes(file):
    return {name: tensor.data.tobytes() for name, tensor in file.tensors.items()}
