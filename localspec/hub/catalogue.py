"""Models known by name: the packaged models.toml, with the user's own laid over it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import platformdirs

from localspec.errors import LocalspecError
from localspec.gguf.conversion_types import CONVERSION_TYPES
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo, Source, is_gguf_name, is_repo_id, looks_like_path
from localspec.hub.toml_table import TomlTable

PACKAGED_CATALOGUE = Path(__file__).with_name("models.toml")

_VERSION = 1
_SOURCE_OPTIONS = {
    "path": (),
    "repo": ("file", "type", "revision", "known_revision"),
    "checkpoint": ("type", "revision"),
}
_ENTRY_KEYS = (
    *_SOURCE_OPTIONS,
    "file",
    "type",
    "size_bytes",
    "cache_bytes_per_token",
    "revision",
    "known_revision",
    "draft",
    "context",
    "sampling",
    "sampling_without_thinking",
)


@dataclass(frozen=True)
class Entry:
    source: Source
    drafts: tuple[str, ...] = ()
    context: int | None = None
    sampling: Mapping[str, float | int] = field(default_factory=dict)
    sampling_without_thinking: Mapping[str, float | int] = field(default_factory=dict)
    # For an estimate of what fits, before the file is on disk:
    size_bytes: int | None = None
    cache_bytes_per_token: int | None = None  # in f16


@dataclass(frozen=True)
class Catalogue:
    default: str
    entries: Mapping[str, Entry]  # by lower-case name


def user_catalogue_path() -> Path:
    return platformdirs.user_config_path("localspec") / "models.toml"


def packaged_catalogue() -> Catalogue:
    return _overlay(Catalogue("", {}), PACKAGED_CATALOGUE)


def load_catalogue() -> Catalogue:
    catalogue = packaged_catalogue()
    user_path = user_catalogue_path()
    return _overlay(catalogue, user_path) if user_path.exists() or user_path.is_symlink() else catalogue


def default_model() -> str:
    return load_catalogue().default


def _overlay(base: Catalogue, path: Path) -> Catalogue:
    document = TomlTable.load(path)
    if (version := document.integer("version", 1) or _VERSION) > _VERSION:
        raise LocalspecError(f"{path} has version {version}, and this localspec reads {_VERSION}. Upgrade localspec.")
    document.allow_only(("version", "default", "models"))

    models = document.table("models")
    entries: dict[str, Entry] = {}
    for written in models.values:
        name = written.strip().lower()
        if name in entries or not name or ":" in name or "," in name:
            raise models.error(written, "needs another name: one of its own, without a colon or a comma.")
        entries[name] = _read_entry(models.table(written), base.entries.get(name))
    default = document.text("default")
    return Catalogue(_model_name(default, path) if default else base.default, {**base.entries, **entries})


def _read_entry(table: TomlTable, base: Entry | None) -> Entry:
    """Keys that the table leaves out keep the values of `base`."""
    if rest := _unquoted_rest(table.values):
        name = table.prefix.removeprefix("models.") + rest
        raise LocalspecError(f'{table.path}: a name with a dot needs quotes. Write [models."{name}"].')
    table.allow_only(_ENTRY_KEYS)
    source = _read_source(table, base.source if base else None)
    base = base or Entry(source)
    same_file = base if source == base.source else Entry(source)  # sizes describe one file
    drafts = table.texts("draft")
    return Entry(
        source,
        base.drafts if drafts is None else tuple(_model_name(draft, table.path) for draft in drafts),
        table.integer("context", 1) or base.context,
        {**base.sampling, **_read_sampling(table.table("sampling"))},
        {**base.sampling_without_thinking, **_read_sampling(table.table("sampling_without_thinking"))},
        table.integer("size_bytes", 1) or same_file.size_bytes,
        table.integer("cache_bytes_per_token", 1) or same_file.cache_bytes_per_token,
    )


def _unquoted_rest(values: Mapping[str, object]) -> str:
    """TOML reads [models.a3.5-0.8b] as a table 8b inside 5-0 inside a3. Given a3's values, this is "5-0.8b"."""
    for key, value in values.items():
        if key[:1].isdigit() and isinstance(value, dict):
            return f"{key}.{_unquoted_rest(value)}".removesuffix(".")
    return ""


def _read_source(table: TomlTable, base: Source | None) -> Source:
    kinds = [kind for kind in _SOURCE_OPTIONS if kind in table.values]
    if len(kinds) > 1:
        raise table.error(kinds[1], f"cannot be used together with {kinds[0]}. Keep one of them.")
    source = _new_source(table, kinds[0]) if kinds else base
    if source is None:
        raise table.error("path", "is missing. Give the model a path, a repo or a checkpoint.")

    kind = "path" if isinstance(source, Path) else "repo" if isinstance(source, HubGguf) else "checkpoint"
    for option in ("file", "type", "revision", "known_revision"):
        if option in table.values and option not in _SOURCE_OPTIONS[kind]:
            raise table.error(option, f"does not apply to a model given by {kind}. Remove it.")
    if isinstance(source, Path):
        return source

    repo = replace(source.repo, revision=table.text("revision") or source.repo.revision)
    file, weight_type = table.text("file"), table.text("type")
    if isinstance(source, HubCheckpoint):
        if weight_type and weight_type.upper() not in CONVERSION_TYPES:
            raise table.error("type", f"should be one of {', '.join(CONVERSION_TYPES)}, not {weight_type!r}.")
        return HubCheckpoint(repo, (weight_type or source.weight_type).upper())
    if file and weight_type:
        raise table.error("type", "cannot be used together with file. Keep one of them.")
    if file and not is_gguf_name(file):
        raise table.error("file", f"should end in .gguf, unlike {file!r}.")
    if not (wanted := file or weight_type or source.wanted):
        raise table.error("file", "is missing. Give a repo either a file or a type.")
    inherited = source.known_revision if wanted == source.wanted else None
    return HubGguf(repo, wanted, table.text("known_revision") or inherited)


def _new_source(table: TomlTable, kind: str) -> Source:
    """The source before its options are applied."""
    location = table.text(kind) or ""
    if kind == "path":
        return _local_path(location, table.path)
    if not is_repo_id(location):
        raise table.error(kind, f"should be a Hugging Face repository, as owner/name, not {location!r}.")
    return HubGguf(Repo(location), "") if kind == "repo" else HubCheckpoint(Repo(location), "Q8_0")


def _read_sampling(table: TomlTable) -> dict[str, float | int]:
    table.allow_only(SAMPLER_SETTINGS)
    values = {
        key: (table.integer if setting.whole else table.number)(key, setting.low, setting.high)
        for key, setting in SAMPLER_SETTINGS.items()
    }
    return {key: value for key, value in values.items() if value is not None}


def _model_name(name: str, catalogue: Path) -> str:
    return str(_local_path(name, catalogue)) if looks_like_path(name) else name


def _local_path(text: str, catalogue: Path) -> Path:
    """A relative path starts at the catalogue's folder, wherever localspec is run."""
    try:
        return catalogue.parent / Path(text).expanduser()
    except RuntimeError:
        raise LocalspecError(f"{catalogue}: {text!r} starts with an unknown user's home. Write ~/ for yours.") from None
