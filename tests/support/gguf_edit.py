"""Writes a GGUF again with some of its keys or tensors changed."""

import gguf
import numpy as np

from localspec.gguf.dequantize import decode_rows
from localspec.gguf.reader import open_gguf


def edited(source, output, keys=(), tensors=()):
    """`keys` and `tensors` map a name to its new value, or to None to drop it. A new tensor is a numpy array."""
    file, keys, tensors = open_gguf(source), dict(keys), dict(tensors)
    writer = gguf.GGUFWriter(output, keys.pop("general.architecture", file.metadata.string("general.architecture")))
    for field in gguf.GGUFReader(source).fields.values():
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            value = keys.pop(field.name, field.contents())
            if value is not None:
                writer.add_key_value(field.name, value, *field.types[:2])
    for name, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    for name, tensor in (dict(file.tensors) | tensors).items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(name, tensor.astype(np.float32))
        elif tensor is not None:
            writer.add_tensor(name, tensor.data.reshape(*tensor.shape[:-1], -1), raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def with_noisy_output(source, output):
    """A draft model for a random model, which agrees with it about three times in four."""
    norm = decode_rows(open_gguf(source).tensors["output_norm.weight"])
    noise = 0.2 * np.random.default_rng(0).standard_normal(len(norm))
    return edited(source, output, tensors={"output_norm.weight": norm + noise})
