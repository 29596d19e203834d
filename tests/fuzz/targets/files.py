"""Files that people edit or disks damage, and the bytes of a request's body. The first byte picks the kind."""

import gzip
import json
import random
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from harnesses import shapes

from localspec.bench.prompts import read_prompts
from localspec.cache.disk.entries import DamagedEntryError, Finder, TokenChain
from localspec.errors import LocalspecError
from localspec.files.json_spans import members
from localspec.harnesses import merge
from localspec.harnesses.changes import changes, same
from localspec.harnesses.known import HARNESSES, Server
from localspec.hub.catalogue import load_catalogue
from localspec.server import body
from localspec.server.errors import ApiError
from localspec.server.large_bodies import lift_files

_SERVER = Server("http://localhost:1", "a.b", 8192, 'k"$', vision=True)
_WRITERS = {"JSON": shapes.Json, "TOML": shapes.Toml, "YAML": shapes.Yaml}
_CHAIN, _PAGE = TokenChain([1, 2, 3]), np.arange(8, dtype=np.uint8)
_BODY = b'{"a": [{"url" : "\1"}, 1e3, "\\"data\\":\\"\1"], "data": "\\/\\u0041\1", "b": "\\ud83d\\ude00\\ud83d"}'
_CATALOGUE = """version = 1
default = "./a.gguf"
[models.a]
path = "~/a.gguf"
draft = ["b", "../c.gguf"]
aliases = "gpt-[4]*"
sampling = { temperature = 0.5, top_k = 5 }
chat_template_file = "t.jinja"
[models."b.1"]
repo = "a/b"
file = "b.gguf"
draft_only = ["mtp"]
mmproj = "none"
[models.smollm2-360m]
type = "f16"
context = 512
"""


def _configuration(name, folder, data):
    """The file is left alone, or gets the settings and keeps its other keys. A second time changes nothing."""
    configuration = replace(HARNESSES[name](_SERVER), path=folder / "configuration")
    for earlier in folder.glob("configuration*"):
        earlier.unlink()
    configuration.path.write_bytes(data)
    try:
        written = merge.write(configuration).data
    except LocalspecError as refusal:
        assert configuration.path.read_bytes() == data, refusal
        raise
    assert not list(changes(written, configuration.settings))
    if isinstance(old := configuration.format.read(data.decode("utf-8-sig")), dict):
        assert all(same(old[key], written[key]) for key in old.keys() - configuration.settings.keys() if key == key)
    assert not merge.write(configuration).changed
    configuration.overruled(written)


def _configurations(name):
    configuration = HARNESSES[name](_SERVER)
    for rng in map(random.Random, range(4)):
        yield _WRITERS[configuration.format.name](rng).document(shapes.near(rng, configuration.settings)).encode()


def _catalogue(folder, data):
    _put(folder / "home/localspec/models.toml", data)
    load_catalogue().aliased("gpt-4")


def _prompts(folder, data):
    assert all(read_prompts([_put(folder / "prompts", data)]).values())


def _cache_entry(folder, data):
    """Only the bytes that were written are ever read back."""
    entry = _CHAIN.entry(f"{folder}/namespace", "page", 3)
    _put(Path(entry.path), data)
    assert Finder().longest(_CHAIN.entry(entry.namespace, "page", 2)) in (None, (entry, 2))
    try:
        assert entry.read(_PAGE.size).tobytes() == _PAGE.tobytes()
    except DamagedEntryError:
        raise LocalspecError("It is computed again.") from None


def _body(_, data):
    """With its files lifted out, it reads as it does whole. A byte 1 stands for a file."""
    whole, data = None, data.replace(b"\1", b"A" * 1024)
    with suppress(ApiError):
        whole = body.parse_json(data)
    try:
        rest, files = lift_files(data)
        assert body.parse_json(rest, None, files) == whole
    except ApiError as refusal:
        assert whole is None
        raise LocalspecError(refusal.message) from None
    text = json.dumps(whole, indent=len(data) % 2 or None)
    assert {key: json.loads(text[start:end]) for key, _, start, end in members(text, 0)} == whole


def _compressed(_, data):
    try:
        plain = body._decompress(bytearray(data), "gzip" if data[:1] == b"\x1f" else "deflate", 1 << 16)
    except ApiError as refusal:
        raise LocalspecError(refusal.message) from None
    assert len(plain) <= 1 << 16


def _put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


_SEEDS = {partial(_configuration, name): [*_configurations(name)] for name in HARNESSES} | {
    _catalogue: [_CATALOGUE.encode()],
    _prompts: [b"a\r\nb\n", b'{"prompt": "a", "category": "b"}\n[{"role": "user", "content": "c"}]', b'{"a": ["b"]}'],
    _cache_entry: [b"".join(_CHAIN.entry("namespace", "page", 3).encode([_PAGE]))],
    _body: [_BODY, '{"é": 1}'.encode("utf-16")],
    _compressed: [gzip.compress(_BODY, mtime=0), zlib.compress(_BODY)],
}
_READERS = [*_SEEDS]


def seeds():
    return [bytes([_READERS.index(reader)]) + data for reader, each in _SEEDS.items() for data in each]


@contextmanager
def target(folder):
    yield lambda data: _READERS[int.from_bytes(data[:1]) % len(_READERS)](folder, data[1:])
