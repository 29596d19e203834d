"""GGUF files put together by hand, so that any field can be wrong."""

import struct

F32, Q8_0 = 0, 8
UINT32, STRING, ARRAY = 4, 8, 9


def text(value):
    encoded = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(encoded)) + encoded


def key(name, value_type, payload):
    return text(name) + struct.pack("<I", value_type) + payload


def integer_key(name, value):
    return key(name, UINT32, struct.pack("<I", value))


def array(item_type, count, payload=b""):
    return struct.pack("<IQ", item_type, count) + payload


def tensor(name, shape=(8,), weight_type=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), weight_type, offset)


def gguf(keys=(), tensors=(), data=b"", *, version=3, alignment=32, key_count=None, tensor_count=None):
    header = b"GGUF" + struct.pack("<IQQ", version, tensor_count or len(tensors), key_count or len(keys))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment) + data
