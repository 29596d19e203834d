"""Properties of the header parser, with the gguf package's writer as the oracle."""

import itertools

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gguf_bytes import ARRAY, Q8_0, STRING, UINT32, array, gguf, integer_key, key, tensor, text

from localspec.gguf.header import HeaderError, parse_header

SCALARS = {
    GGUFValueType.BOOL: st.booleans(),
    GGUFValueType.STRING: st.text(),
    GGUFValueType.FLOAT32: st.floats(width=32, allow_nan=False),
    GGUFValueType.FLOAT64: st.floats(allow_nan=False),
}
for bits in (8, 16, 32, 64):
    SCALARS[GGUFValueType[f"UINT{bits}"]] = st.integers(0, 2**bits - 1)
    SCALARS[GGUFValueType[f"INT{bits}"]] = st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
TYPED_VALUES = st.one_of(
    st.tuples(st.just(kind), values | st.lists(values, min_size=1, max_size=4)) for kind, values in SCALARS.items()
)
TENSORS = st.tuples(st.sampled_from(list(GGML_QUANT_SIZES)), st.lists(st.integers(1, 3), min_size=1, max_size=4))
NAMES = st.text(min_size=1, max_size=12)

SAMPLE = gguf(
    [
        integer_key("general.alignment", 32),
        key("tokens", ARRAY, array(STRING, 2, text("é") + text("two"))),
        key("nested", ARRAY, array(ARRAY, 2, array(UINT32, 1, b"\7\0\0\0") + array(STRING, 0))),
    ],
    [tensor("norm"), tensor("matrix", (2, 32), Q8_0, offset=32)],
    bytes(32 + 68),
)


@given(st.dictionaries(NAMES, TYPED_VALUES, max_size=6), st.dictionaries(NAMES, TENSORS, max_size=4))
def test_reads_back_whatever_the_gguf_package_writes(tmp_path_factory, values, tensors):
    path = tmp_path_factory.getbasetemp() / "round-trip.gguf"
    writer = GGUFWriter(path, "test")
    for name, (kind, value) in values.items():
        writer.add_key_value(name, value, *((GGUFValueType.ARRAY, kind) if isinstance(value, list) else (kind,)))
    expected = {}
    for seed, (name, (weight_type, (*outer, blocks))) in enumerate(tensors.items()):
        block_values, block_bytes = GGML_QUANT_SIZES[weight_type]
        data = np.random.default_rng(seed).integers(0, 256, (*outer, blocks * block_bytes), np.uint8)
        writer.add_tensor(name, data, raw_dtype=weight_type)
        expected[name] = (weight_type, (*outer, blocks * block_values), data.tobytes())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    content = path.read_bytes()
    header = parse_header(content, len(content))
    data = content[header.data_start :]
    assert header.values == {"general.architecture": "test"} | {name: value for name, (_, value) in values.items()}
    assert {t.name: (t.type, t.shape, data[t.offset : t.offset + t.size_bytes]) for t in header.tensors} == expected


def test_reads_nested_and_empty_arrays():
    assert parse_header(SAMPLE, len(SAMPLE)).values["nested"] == [[7], []]


def test_refuses_a_file_cut_at_any_byte():
    for length in range(1, len(SAMPLE)):
        with pytest.raises(HeaderError, match="cut short"):
            parse_header(SAMPLE[:length], length)


@settings(max_examples=600)
@given(
    st.lists(
        st.tuples(
            st.integers(4, len(SAMPLE) - 101),
            st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\xff" * 7 + b"\x7f", bytes(8)]),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_corrupted_header_is_refused_in_one_line_or_is_still_safe(edits):
    content = bytearray(SAMPLE)
    for position, replacement in edits:
        content[position : position + len(replacement)] = replacement
    try:
        header = parse_header(bytes(content), len(content))
    except HeaderError as error:
        assert str(error).isprintable()
    else:
        spans = sorted((entry.offset, entry.offset + entry.size_bytes) for entry in header.tensors)
        assert all(0 <= start < stop <= len(content) - header.data_start for start, stop in spans)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
