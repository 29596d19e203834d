"""ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, which lie in blobs/ under their hashes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic_core import core_schema as cs

from localspec.errors import LocalspecError
from localspec.files.validation import InvalidError, table, validate
from localspec.hub.addresses import HUB_HOSTS
from localspec.hub.catalogue import SAMPLING_KEYS, Entry
from localspec.hub.other_runners.found import (
    Found,
    Warn,
    children,
    descendants,
    is_file,
    named_folder,
    read_object,
    read_text,
)
from localspec.hub.sources import is_gguf_name

OLLAMA = "ollama"
SYSTEM_ROOT = Path("/")

_SERVICE_FOLDERS = ("usr/share/ollama/.ollama/models", "var/lib/ollama/.ollama/models", "var/lib/ollama")
_UNIT = "etc/systemd/system/ollama.service"
_UNIT_SETTING = re.compile(
    r'^\s*Environment\s*=.*?(?:"OLLAMA_MODELS=([^"\n]+)"|OLLAMA_MODELS="?([^"\s]+))', re.MULTILINE
)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_PARAMETERS = table(SAMPLING_KEYS | {"num_ctx": cs.int_schema()}, closed=False)


def ollama_models(warn: Warn) -> Iterator[Found]:
    for folder in _folders():
        for manifest in filter(is_file, descendants(folder / "manifests", 4, warn)):
            yield _found(manifest, folder / "blobs")


def _folders() -> list[Path]:
    """The shell's OLLAMA_MODELS does not reach the service, so it hides none of the other folders."""
    unit = SYSTEM_ROOT / _UNIT
    units = "\n".join(map(read_text, [unit, *children(Path(f"{unit}.d"), lambda _: None)]))
    named = [os.environ.get("OLLAMA_MODELS"), "~/.ollama/models", *map("".join, _UNIT_SETTING.findall(units))]
    folders = [folder for each in named for folder in named_folder(each)]
    return list(dict.fromkeys([*folders, *(SYSTEM_ROOT / each for each in _SERVICE_FOLDERS)]))


def _found(manifest: Path, blobs: Path) -> Found:
    host, namespace, model, tag = manifest.parts[-4:]
    whole = f"{host}/{namespace}/{model}"
    short = whole.removeprefix("registry.ollama.ai/library/").removeprefix("registry.ollama.ai/")
    aliases = (f"{whole}:{tag}", *[short] * (tag == "latest"))
    layers = _layers(manifest, blobs)
    if refusal := _refusal(manifest, layers):
        return Found(f"{short}:{tag}", OLLAMA, manifest, aliases, refusal=refusal)
    name, repo, file = f"{short}:{tag}", "", ""
    if host.lower() in HUB_HOSTS:  # the tag is the file's name, or its weight type, which by custom ends that name
        repo = f"{namespace}/{model}"
        file = tag if is_gguf_name(tag) else f"{re.sub('(?i)-GGUF$', '', model)}-{tag}.gguf"
    mmproj = next(filter(is_file, layers.get("projector", [])), None)
    return Found(name, OLLAMA, layers["model"][0], aliases, repo, file, partial(_entry, name, layers), mmproj=mmproj)


def _layers(manifest: Path, blobs: Path) -> dict[str, list[Path]]:
    """By the last word of their media types."""
    layers = defaultdict(list)
    with suppress(TypeError, KeyError, AttributeError):
        for layer in read_object(manifest)["layers"]:
            if not (digest := _DIGEST.fullmatch(layer["digest"])):
                return {}
            layers[layer["mediaType"].rpartition(".")[2]].append(blobs / f"sha256-{digest[1]}")
        return dict(layers)
    return {}


def _refusal(manifest: Path, layers: Mapping[str, list[Path]]) -> str:
    if "model" not in layers:
        if "config" in read_object(manifest):
            return "has no GGUF file: it is a cloud or safetensors model"
        return f"has a manifest that is damaged or unreadable, {manifest}"
    if "adapter" in layers or len(layers["model"]) > 1:
        return "is made of several files, such as a LoRA adapter, which localspec does not join"
    needed = [path for kind in ("model", "system", "params") for path in layers.get(kind, [])]
    return next((f"lacks its file {path}" for path in needed if not is_file(path)), "")


def _entry(name: str, layers: Mapping[str, list[Path]]) -> Entry:
    """With its Modelfile's SYSTEM, and those PARAMETERs that an entry can hold."""
    try:
        values = validate(_PARAMETERS, read_object(layers["params"][-1]) if "params" in layers else {})
    except InvalidError as error:
        raise LocalspecError(
            f"In ollama's parameters for {name}, {error} Name its file, {layers['model'][0]}."
        ) from None
    return Entry(
        layers["model"][0],
        tuple(map(str, layers.get("draft", []))),
        values["num_ctx"] if values.get("num_ctx", 0) > 1 else None,
        {key: value for key, value in values.items() if key in SAMPLING_KEYS},
        system=read_text(layers["system"][-1]) if "system" in layers else None,
    )
