"""Trees of values: a JSON Schema, other runners' manifests and layouts, and localspec's own records."""

import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
from gguf import GGMLQuantizationType
from hub.other_runners import Home
from text.forms import FORMATS
from text.vocabularies import decode

from fuzz.targets.notations import walker
from localspec.backends.gpu.checks.self_test import Scope
from localspec.backends.gpu.checks.self_test_record import Record, take_faults
from localspec.backends.gpu.parallel.peer_record import PeerRecord
from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.tuning_file import read_tuning
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.gguf.ollama_layout import in_llama_cpp_layout
from localspec.gguf.tensor import GgufTensor
from localspec.hub import answers
from localspec.hub.other_runners.search import find_others, named
from localspec.hub.receipts import fetched_files
from localspec.hub.sources import HubGguf, Repo
from localspec.server.body import parse_json
from localspec.server.errors import ApiError
from localspec.speculation.saved_costs import SavedCosts
from localspec.text.parts import Tool
from localspec.tui import preferences

IS_JSON = True

_PROPERTIES = [
    {"type": "string", "format": "date", "pattern": "^(?=a)[a-c]+$", "minLength": 1, "maxLength": 3},
    {"type": ["number", "null"], "exclusiveMinimum": -1.5, "maximum": 9, "multipleOf": 0.5},
    {"type": "array", "prefixItems": [{"const": {"a": [1]}}], "items": {"enum": ["a", 1]}, "uniqueItems": True},
    {"type": "array", "items": {"$ref": "#"}, "minItems": 0, "maxItems": 1},
    {"type": "object", "patternProperties": {"^a": {"type": "boolean"}}, "additionalProperties": False},
    {"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": {"$ref": "#/$defs/b"}},
    {"oneOf": [{"allOf": [{"$ref": "#/$defs/b"}, {"maximum": 5}]}, {"type": "string", "format": "uuid"}]},
]
_SCHEMA = {"required": ["a"], "additionalProperties": False, "$defs": {"b": {"type": "integer", "minimum": 3}}}
_BLOB = ".ollama/models/blobs/sha256-"
_LAYERS = [
    {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit * 64}"}
    for digit, kind in zip("012", ("model", "params", "system"), strict=True)
]
_FILES = {
    ".ollama/models/manifests/hf.co/a/b/latest": {"config": {}, "layers": _LAYERS},
    _BLOB + "0" * 64: "GGUF",
    _BLOB + "1" * 64: {"temperature": 0.5, "num_ctx": 512, "stop": ["a"]},
    _BLOB + "2" * 64: "Be brief.",
    "etc/systemd/system/ollama.service": '[Service]\nEnvironment="A=b" "OLLAMA_MODELS=~/a b"',
    ".lmstudio-home-pointer": "~/.lmstudio",
    ".lmstudio/settings.json": {"downloadsFolder": "~/models"},
    "models/a/b-GGUF/b-UD-Q4_K_XL.gguf": "GGUF",
    "llama.cpp/manifest=a=b_c=latest.json": {},
    "llama.cpp/a_b_c_d-Q8_0.gguf": "GGUF",
    "models--a--c/refs/main": "1",
    "models--a--c/snapshots/1/c-Q8_0.gguf": "GGUF",
    "localspec/tuning.json": {"version": 1, "cards": {"a": {name: each[0] for name, each in CHOICES.items()}}},
    "localspec/chat.json": {"version": 1, "model": "a", "theme": "light"},
    "localspec/fetched/models--a--c/1.json": {"version": 1, "repo": "a/c", "file": "c.gguf", "stamp": [1, 2]},
    "costs.json": {"version": 2, "costs": [{"rows": 1, "seconds": 0.1}, {"rows": 8, "seconds": 0.2}]},
}
_CARD = Card("hip", 0, "a", "gfx1201", 1, 1, False)
_FINDINGS = {"safe_families": {"gemv": "a"}, "graph_fault": None, "unnamed_fault": False}
_RECORDS = [
    {"version": 2, "cards": [asdict(_CARD)]} | _FINDINGS,
    {"version": 1, "boot": "a", "fault": "b"},
    {"version": 1, "file": "a.gguf", "path": "/a-00001-of-00002.gguf"},
    {"version": 1, "file": "a.gguf", "expires": 1},
]
_KEYS = {"block_count": 2, "vision.block_count": 1, "attention.head_count_kv": [0, 2], "ssm.v_head_reordered": True}
_LAYOUT = {f"qwen35.{key}": value for key, value in _KEYS.items()}
_LAYOUT |= {"general.architecture": "qwen35", "tokenizer.ggml.eos_token_ids": [1, 2]}
_TENSORS = ["v.a", "blk.0.ssm_dt", "mtp.fc.weight", "mtp.norm.weight"]
_TENSORS += [f"mtp.layers.0.mlp.experts.{expert}.up_proj.weight" for expert in (0, 1)]


def seeds():
    schemas = [{"schema": {"properties": {"a": each}} | _SCHEMA} for each in _PROPERTIES]
    others = {"files": _FILES}, {"layout": _LAYOUT, "has": _TENSORS}, *({"record": each} for each in _RECORDS)
    return [json.dumps(each).encode() for each in (*schemas, *others)]


def _schema(schema, seed):
    """As a strict tool's, in each format by turns. What the grammar has ended is a whole call, or a reported fault."""
    form, tool = [*FORMATS][seed % len(FORMATS)], Tool("t", "", schema, strict=True)
    if (ids := walker().walk(walker().matcher(None, form, [tool]), seed, most=150)) is not None:
        parser = FORMATS[form].parser([tool])
        parser.push(decode(walker().tokenizer, ids))
        assert parser.whole_calls == 1 or parser.violation not in (None, "JSON's syntax")


def _files(home, files):
    shutil.rmtree(home.path, ignore_errors=True)
    for name in files.keys() & _FILES:
        home.put(name, files[name] if isinstance(files[name], str) else json.dumps(files[name]))
    (costs := SavedCosts({})).path = home.path / "costs.json"
    assert np.isfinite(costs.read().up_to(16)).all()
    fetched_files(), preferences.starting_theme(), preferences.model_paths(), read_tuning()
    for found in (others := find_others()):
        named(found.name, others)
        found.read_entry and found.read_entry()


def _record(content):
    """As each of the records that are named by a hash."""
    source, peers = HubGguf(Repo("a/b"), "Q8_0"), PeerRecord([_CARD])
    self_test = Record.open([], False, Variants(), Scope())
    for path in (self_test.path, peers._path, answers._record(source), answers._mmproj_record(source)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
    Record.open([], False, Variants(), Scope()), take_faults(_CARD), peers.fault()
    answers.recall_answer(source), answers.recall_mmproj(source)


def _layout(keys, names):
    tensors = {name: GgufTensor(name, GGMLQuantizationType.F32, (1, 2), np.zeros(8, np.uint8)) for name in names}
    assert len(in_llama_cpp_layout(Metadata(Path(), keys), tensors)[1]) <= len(tensors)


@contextmanager
def target(folder):
    home, iterdir = Home(folder / "home"), Path.iterdir

    def run(data):
        try:
            document = parse_json(data or b"{}")  # as the server does, before it looks at a schema
        except ApiError as refusal:
            raise LocalspecError(refusal.message) from None
        match document:
            case {"schema": dict(schema)}:
                _schema(schema, len(data))
            case {"files": dict(files)}:
                _files(home, files)
            case {"record": content}:
                _record(content)
            case {"layout": dict(keys), "has": list(names)}:
                _layout(keys, map(str, names))

    def within_folder(path):
        """A setting may name any folder of this machine."""
        return iterdir(path) if Path(os.path.normpath(path)).is_relative_to(folder) else iter(())

    with (
        patch.dict(os.environ, HOME=str(home.path), LOCALSPEC_OWN_MODELS_ONLY="0"),
        patch("localspec.hub.other_runners.ollama.SYSTEM_ROOT", home.path),
        patch.object(Path, "iterdir", within_folder),
    ):
        yield run
