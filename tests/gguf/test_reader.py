import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from support.gguf_bytes import ARRAY, Q8_0, STRING, UINT32, array, gguf, integer_key, key, tensor, text

from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.gguf.reader import open_gguf

GOOD = gguf([integer_key("a", 1)], [tensor("first"), tensor("last", offset=32)], bytes(range(64)))
DAMAGED = {
    "is empty": b"",
    "cut short in its header": GOOD[:30],
    "cut short in its tensor table": GOOD[:60],
    "cut short in tensor 'last': 1 bytes": GOOD[:-1],
    "HTML page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "safetensors": struct.pack("<Q", 8) + b'{"a":{}}',
    "not a GGUF": b"PK\3\4 an archive",
    f"claims {2**60} tensors": gguf(tensor_count=2**60),
    f"claims {2**60} keys": gguf(key_count=2**60),
    f"claims {2**60} items": gguf([key("a", ARRAY, array(UINT32, 2**60))]),
    f"claims {2**60} bytes": gguf([struct.pack("<Q", 2**60)]),
    "version 1": gguf(version=1),
    "version 4": gguf(version=4),
    "big-endian": gguf(version=3 << 24),
    "key 'a' twice": gguf([integer_key("a", 1)] * 2),
    "unknown value type 13": gguf([key("a", 13, bytes(8))]),
    "nest": gguf([key("a", ARRAY, array(ARRAY, 1) * 5000)]),
    "not UTF-8": gguf([key("a", STRING, text(b"\xff"))]),
    "general.alignment": gguf([integer_key("general.alignment", 48)]),
    "tensor 'a' twice": gguf([], [tensor("a"), tensor("a", offset=32)], bytes(64)),
    "'a' and 'b' overlap": gguf([], [tensor("a", (16,)), tensor("b", offset=32)], bytes(64)),
    "not aligned": gguf([], [tensor("a", offset=4)], bytes(64)),
    "cut short in tensor 'far'": gguf([], [tensor("far", offset=2**63)], bytes(64)),
    "cut short in tensor 'wraps'": gguf([], [tensor("wraps", (2**32, 2**32))], bytes(64)),
    "unknown weight type 999": gguf([], [tensor("a", weight_type=999)], bytes(64)),
    "rows of 16 values": gguf([], [tensor("a", (2, 16), Q8_0)], bytes(64)),
    "5 dimensions": gguf([], [tensor("a", (1,) * 5)], bytes(64)),
    "empty shape": gguf([], [tensor("a", (0, 8))], bytes(64)),
}


def write(path, content):
    path.write_bytes(content)
    return path


def contents(file):
    return {name: (each.type, each.shape, each.data.tobytes()) for name, each in file.tensors.items()}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_gets_one_line_with_its_name_and_the_cause(tmp_path, cause):
    path = write(tmp_path / "model.gguf", DAMAGED[cause])
    with pytest.raises(LocalspecError, match=f"^{re.escape(str(path))} .*{cause}.*$"):
        open_gguf(path)


def test_a_folder_or_a_missing_file_is_named(tmp_path):
    with pytest.raises(LocalspecError, match="is a folder"):
        open_gguf(tmp_path)
    with pytest.raises(LocalspecError, match=r"absent\.gguf does not exist"):
        open_gguf(tmp_path / "absent.gguf")


def test_trailing_padding_is_fine(tmp_path):
    file = open_gguf(write(tmp_path / "model.gguf", GOOD + bytes(1000)))
    assert file.tensors["last"].data.tobytes() == bytes(range(32, 64))
    assert file.size_bytes == len(GOOD) + 1000


def test_tensors_match_the_gguf_packages_reader_and_are_read_only(tiny_llama):
    file = open_gguf(tiny_llama)
    assert contents(file) == {
        each.name: (each.tensor_type, tuple(each.shape[::-1]), each.data.tobytes())
        for each in GGUFReader(tiny_llama).tensors
    }
    assert not any(each.data.flags.writeable for each in file.tensors.values())


def resident_kib(path):
    return int(re.search(rf"{re.escape(str(path))}\n.*?Rss:\s+(\d+)", Path("/proc/self/smaps").read_text(), re.S)[1])


def test_reading_a_tensor_leaves_none_of_the_file_resident(tmp_path):
    data = np.random.default_rng(0).bytes(16 << 20)
    path = write(tmp_path / "model.gguf", gguf([], [tensor("a", (4 << 20,))], data))
    mapped = open_gguf(path).tensors["a"]
    assert mapped.read().tobytes() == data and mapped.read(5, 8 << 20).tobytes() == data[5 : 8 << 20]
    assert resident_kib(path) == 0


def test_a_header_longer_than_usual_is_read_in_full(tmp_path):
    long = key("long", STRING, text(bytes(40 << 20)))
    file = open_gguf(write(tmp_path / "model.gguf", gguf([long, integer_key("after", 7)], [tensor("a")], bytes(32))))
    assert file.metadata.integer("after") == 7 and file.tensors["a"].read().size == 32


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_llama_cpps_split_files_open_from_any_part(llama_cpp, tiny_llama, tmp_path, options):
    command = [llama_cpp / "llama-gguf-split", "--split-max-tensors", "8", *options, tiny_llama, tmp_path / "tiny"]
    subprocess.run(command, check=True, capture_output=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) >= 3
    for part in parts:
        file = open_gguf(part)
        assert contents(file) == contents(open_gguf(tiny_llama))
        assert (file.path, file.size_bytes) == (parts[0], sum(path.stat().st_size for path in parts))
        assert file.metadata.string("general.architecture") == "llama"


def split_part(index, name, total=2):
    keys = [integer_key("split.no", index), integer_key("split.count", 2), integer_key("split.tensors.count", total)]
    return gguf(keys, [tensor(name)], bytes(32))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (split_part(0, "a"), None, "m-00002-of-00002.gguf is missing"),
        (split_part(0, "a"), split_part(1, "b")[:-1], "m-00002-of-00002.gguf is cut short"),
        (split_part(0, "a"), split_part(0, "b"), "does not hold part 2 of 2"),
        (split_part(0, "a"), split_part(1, "a"), "repeats the tensor 'a'"),
        (split_part(0, "a", total=3), split_part(1, "b"), "hold 2 tensors, not 3"),
    ],
    ids=["missing", "cut", "wrong part", "repeated", "too few"],
)
def test_parts_that_do_not_belong_together_are_refused(tmp_path, first, second, message):
    if second:
        write(tmp_path / "m-00002-of-00002.gguf", second)
    with pytest.raises(LocalspecError, match=message):
        open_gguf(write(tmp_path / "m-00001-of-00002.gguf", first))


def test_a_renamed_part_is_told_its_name(tmp_path):
    with pytest.raises(LocalspecError, match="NAME-00002-of-00002"):
        open_gguf(write(tmp_path / "model.gguf", split_part(1, "a")))


VALUES = {"integer": 3, "number": 0.5, "string": "a", "flag": True, "strings": ["a"], "integers": [1], "numbers": [0.5]}


@pytest.mark.parametrize("getter", VALUES)
def test_metadata_getters_check_presence_and_type(getter):
    get = getattr(Metadata(Path("model.gguf"), VALUES), getter)
    assert get(getter) == get(getter, None) == VALUES[getter]
    assert get("absent", None) is None
    with pytest.raises(LocalspecError, match=r"model\.gguf lacks the key absent"):
        get("absent")
    for other in VALUES.keys() - {getter}:
        if (getter, other) in (("number", "integer"), ("numbers", "integers")):
            assert get(other) == VALUES[other]
        else:
            with pytest.raises(LocalspecError, match=rf"model\.gguf: the key {other} should be"):
                get(other, None)
