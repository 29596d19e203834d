"""Models known by name: the packaged models.toml, overridden by the user's own."""

import glob
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
from pydantic_core import core_schema as cs

from localspec.errors import LocalspecError
from localspec.files.validation import InvalidError, number, table, validate
from localspec.gguf.conversion_types import CONVERSION_TYPES
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo, Source, is_gguf_name, is_repo_id, looks_like_path
from localspec.hub.toml_file import read_toml

PACKAGED_CATALOGUE = Path(__file__).with_name("models.toml")

_VERSION = 1
_OPTIONS = ("file", "type", "revision", "known_revision")
_SOURCE_OPTIONS = {"path": (), "repo": _OPTIONS, "checkpoint": ("type", "revision")}
_TEXT, _COUNT = cs.str_schema(strip_whitespace=True, min_length=1), cs.int_schema(ge=1)
SAMPLING_KEYS = {key: number(each.low, each.high, whole=each.whole) for key, each in SAMPLER_SETTINGS.items()}
_NAMES = cs.union_schema([cs.list_schema(_TEXT), cs.no_info_after_validator_function(lambda name: [name], _TEXT)])
_LIST = cs.custom_error_schema(_NAMES, "names", custom_error_message='a list such as ["name"]')
# By their names in EngineOptions. Loading checks their values, as it does those of the command line.
_LOADING = (
    dict.fromkeys(("device", "kernels", "split", "tensor_split", "device_draft", "cache_type_k", "cache_type_v"), _TEXT)
    | dict.fromkeys(("draft_max", "draft_len", "expert_vram"), cs.int_schema(ge=0))
    | dict.fromkeys(("parallel", "threads", "image_min_tokens", "image_max_tokens"), _COUNT)
    | dict.fromkeys(("cache_ram", "cache_disk"), cs.int_schema(ge=-1))
    | {"chat_template_file": _TEXT}
)
_ENTRY = table(
    dict.fromkeys((*_SOURCE_OPTIONS, *_OPTIONS), _TEXT)
    | dict.fromkeys(("context", "size_bytes", "download_bytes", "cache_bytes_per_token", "mmproj_size_bytes"), _COUNT)
    | dict.fromkeys(("sampling", "sampling_without_thinking"), table(SAMPLING_KEYS))
    | {"draft": _LIST, "draft_only": _LIST, "aliases": _LIST, "system": cs.str_schema(), "mmproj": _TEXT}
    | _LOADING
)
_DOCUMENT = table({"version": _COUNT, "default": _TEXT, "models": cs.dict_schema(values_schema=cs.dict_schema())})


@dataclass(frozen=True)
class Entry:
    source: Source
    drafts: tuple[str, ...] = ()  # names, not yet resolved
    context: int | None = None
    sampling: Mapping[str, float | int] = field(default_factory=dict)
    sampling_without_thinking: Mapping[str, float | int] = field(default_factory=dict)  # overrides of `sampling`
    _: KW_ONLY
    options: Mapping[str, str | int] = field(default_factory=dict)  # for loading, where the command line is silent
    system: str | None = None  # for a conversation that brings no system prompt
    aliases: tuple[str, ...] = ()  # in lower case, with * for any text
    mmproj: str | None = None  # its vision tower: a name, not yet resolved, or none. Else that is looked for
    # For an estimate of what fits, before the file is on disk:
    size_bytes: int | None = None
    download_bytes: int | None = None  # of a checkpoint that is not in 16 bits
    cache_bytes_per_token: int | None = None  # in f16
    mmproj_size_bytes: int | None = None


@dataclass(frozen=True)
class Catalogue:
    default: str
    entries: Mapping[str, Entry]  # by lower-case name

    def aliased(self, name: str, *, patterns: bool = True) -> str | None:
        """The entry that has `name` as an alias. Of several patterns, the one that spells out most of it wins."""
        matches = [
            (len(alias.replace("*", "")), "*" not in alias, key)
            for key, entry in self.entries.items()
            for alias in entry.aliases
            if alias == name.lower() or (patterns and fnmatchcase(name.lower(), glob.escape(alias).replace("[*]", "*")))
        ]
        return max(matches)[-1] if matches else None


def check_loading_options(options: Mapping[str, object]) -> None:
    """For options that come from a program, not from a file."""
    try:
        validate(table(_LOADING | {"context": _COUNT, "draft": _TEXT, "mmproj": _TEXT}), dict(options))
    except InvalidError as error:
        raise LocalspecError(f"The option {error}") from None


@cache
def packaged_catalogue() -> Catalogue:
    return _overlay(Catalogue("", {}), PACKAGED_CATALOGUE)


def load_catalogue() -> Catalogue:
    catalogue = packaged_catalogue()
    user_path = platformdirs.user_config_path("localspec") / "models.toml"
    return _overlay(catalogue, user_path) if user_path.exists() or user_path.is_symlink() else catalogue


def _overlay(base: Catalogue, path: Path) -> Catalogue:
    document = read_toml(path)
    if type(version := document.get("version")) is int and version > _VERSION:  # before its new keys are refused
        raise LocalspecError(f"{path} has version {version}, and this localspec reads {_VERSION}. Upgrade localspec.")
    entries: dict[str, Entry] = {}
    try:
        document = validate(_DOCUMENT, document)
        for written, values in document.get("models", {}).items():
            name = written.strip().lower()
            if name in entries or not name or ":" in name or "," in name:
                raise InvalidError(
                    ("models", written), "needs another name: one of its own, without a colon or a comma."
                )
            entries[name] = _read_entry(written, values, base.entries.get(name), path)
        _require_distinct_aliases({**base.entries, **entries})
    except InvalidError as error:
        raise LocalspecError(f"{path}: {error}") from None
    default = _model_name(document["default"], path) if "default" in document else base.default
    return Catalogue(default, {**base.entries, **entries})


def _read_entry(name: str, values: dict[str, Any], base: Entry | None, path: Path) -> Entry:
    """Keys that the table leaves out keep the values of `base`."""
    if rest := _unquoted_rest(values):
        raise LocalspecError(f'{path}: a name with a dot needs quotes. Write [models."{name}.{rest}"].')
    values = validate(_ENTRY, values, "models", name)
    source = _read_source(name, values, base.source if base else None, path)
    base = base or Entry(source)
    same_file = base if source == base.source else Entry(source)  # sizes describe one file
    same_model = base if _origin(source) == _origin(base.source) else Entry(source)  # its weight types share a tower
    mmproj = values.get("mmproj", same_model.mmproj or "auto")
    mmproj = {"auto": None, "none": "none"}.get(mmproj.lower(), _model_name(mmproj, path))
    options = {key: values[key] for key in _LOADING if key in values}
    if "chat_template_file" in options:
        options["chat_template_file"] = str(_local_path(options["chat_template_file"], path))
    if values.get("draft") == ["none"]:  # unlike [], it leaves out an embedded MTP head and lookup too
        options["draft"], values["draft"] = "none", []
    if "draft_only" in values:
        options["draft"] = ",".join(only := [_model_name(each, path) for each in values["draft_only"]]) or "none"
        if any("," in each for each in only):
            raise InvalidError(("models", name, "draft_only"), "cannot hold a comma. Give each drafter its own quotes.")
    return Entry(
        source,
        tuple(_model_name(draft, path) for draft in values["draft"]) if "draft" in values else base.drafts,
        values.get("context", base.context),
        {**base.sampling, **values.get("sampling", {})},
        {**base.sampling_without_thinking, **values.get("sampling_without_thinking", {})},
        options={**base.options, **options},
        system=values.get("system", base.system),
        aliases=tuple(alias.lower() for alias in values.get("aliases", base.aliases)),
        size_bytes=values.get("size_bytes", same_file.size_bytes),
        download_bytes=values.get("download_bytes", same_file.download_bytes),
        cache_bytes_per_token=values.get("cache_bytes_per_token", same_file.cache_bytes_per_token),
        mmproj=mmproj,
        mmproj_size_bytes=values.get(
            "mmproj_size_bytes", same_model.mmproj_size_bytes if mmproj == same_model.mmproj else None
        ),
    )


def _origin(source: Source) -> Path | str:
    return source if isinstance(source, Path) else source.repo.id


def _require_distinct_aliases(entries: Mapping[str, Entry]) -> None:
    owners = {name: name for name in entries}
    for name, entry in entries.items():
        for alias in entry.aliases:
            if (owner := owners.setdefault(alias, name)) != name:
                raise InvalidError(("models", name, "aliases"), f"has {alias!r}, which names {owner} already.")


def _unquoted_rest(values: Mapping[str, object]) -> str:
    """TOML reads [models.a3.5-0.8b] as a table 8b inside 5-0 inside a3. Given a3's values, this is "5-0.8b"."""
    for key, value in values.items():
        if key[:1].isdigit() and isinstance(value, dict):
            return f"{key}.{_unquoted_rest(value)}".removesuffix(".")
    return ""


def _read_source(name: str, values: dict[str, Any], source: Source | None, path: Path) -> Source:
    """`source` is the inherited one."""

    def error(key: str, problem: str) -> InvalidError:
        return InvalidError(("models", name, key), problem)

    match [(kind, values[kind]) for kind in _SOURCE_OPTIONS if kind in values]:
        case [(first, _), (second, _), *_]:
            raise error(second, f"cannot be used together with {first}. Keep one of them.")
        case [("path", location)]:
            source = _local_path(location, path)
        case [(kind, location)]:
            if not is_repo_id(location):
                raise error(kind, f"should be a Hugging Face repository, as owner/name, not {location!r}.")
            source = HubGguf(Repo(location), "") if kind == "repo" else HubCheckpoint(Repo(location), "Q8_0")
    if source is None:
        raise error("path", "is missing. Give the model a path, a repo or a checkpoint.")

    kind = "path" if isinstance(source, Path) else "repo" if isinstance(source, HubGguf) else "checkpoint"
    for option in _OPTIONS:
        if option in values and option not in _SOURCE_OPTIONS[kind]:
            raise error(option, f"does not apply to a model given by {kind}. Remove it.")
    if isinstance(source, Path):
        return source

    repo = replace(source.repo, revision=values.get("revision") or source.repo.revision)
    file, weight_type = values.get("file"), values.get("type")
    if isinstance(source, HubCheckpoint):
        if weight_type and weight_type.upper() not in CONVERSION_TYPES:
            raise error("type", f"should be one of {', '.join(CONVERSION_TYPES)}, not {weight_type!r}.")
        return HubCheckpoint(repo, (weight_type or source.weight_type).upper())
    if file and weight_type:
        raise error("type", "cannot be used together with file. Keep one of them.")
    if file and not is_gguf_name(file):
        raise error("file", f"should end in .gguf, unlike {file!r}.")
    if not (wanted := file or weight_type or source.wanted):
        raise error("file", "is missing. Give a repo either a file or a type.")
    inherited = source.known_revision if wanted == source.wanted else None
    return HubGguf(repo, wanted, values.get("known_revision") or inherited)


def _model_name(name: str, catalogue: Path) -> str:
    return str(_local_path(name, catalogue)) if looks_like_path(name) else name


def _local_path(text: str, catalogue: Path) -> Path:
    """A relative path starts at the catalogue's folder, wherever localspec is run."""
    try:
        return catalogue.parent / Path(text).expanduser()
    except RuntimeError:
        raise LocalspecError(f"{catalogue}: {text!r} starts with an unknown user's home. Write ~/ for yours.") from None
