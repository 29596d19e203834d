"""From options to open model files: the target, the drafters that may draft for it, and its vision tower."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.engine.events import Progress
from localspec.engine.images.placeholders import ImageTokens
from localspec.engine.requests import EngineOptions
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.gguf.reader import GgufFile, open_gguf
from localspec.hub.installed import is_on_disk
from localspec.hub.mmproj import find_mmproj
from localspec.hub.resolve import ResolvedModel, portable_name, resolve_model
from localspec.models.families import Kind, embeds_mtp, kind_of, model_weights
from localspec.models.vision import IMAGE_FAMILIES, VisionTower
from localspec.program.operands import MAX_DRAFTS
from localspec.speculation.lookup import Lookup
from localspec.speculation.policy import Policy
from localspec.text.templates.template import IMAGE_TOKENS
from localspec.text.tokenizer.tokenizer import Tokenizer
from localspec.text.tokenizer.vocabulary import Vocabulary

MTP = "mtp"

Report = Callable[[Progress], None]


@dataclass(frozen=True)
class Source:
    entry: ResolvedModel
    file: GgufFile


@dataclass(frozen=True, eq=False)
class DraftSource:
    name: str
    kind: Kind
    file: GgufFile  # the target's own, for an embedded MTP head
    given: str = MTP  # what --draft calls it, from any folder


@dataclass(frozen=True)
class VisionSource:
    tower: VisionTower
    tokens: ImageTokens


@dataclass(frozen=True)
class ModelFiles:
    target: Source
    tokenizer: Tokenizer
    drafts: Sequence[DraftSource]
    lookup: bool  # --draft asks for it
    warnings: tuple[str, ...]  # of what is left out
    vision: VisionSource | None = None
    no_vision: str = ""  # why not, and the cure

    @property
    def all(self) -> list[GgufFile]:
        return list(dict.fromkeys([self.target.file, *(source.file for source in self.drafts)]))

    def without(self, names: Sequence[str], cause: object) -> "ModelFiles":
        warnings = *self.warnings, *(drafter_warning(name, cause) for name in names)
        return replace(self, drafts=[source for source in self.drafts if source.name not in names], warnings=warnings)

    def without_vision(self, cause: object) -> "ModelFiles":
        warning = f"The vision tower is left out, so the model sees no images. {cause}"
        return replace(self, vision=None, no_vision=warning, warnings=(*self.warnings, warning))


def open_source(name: str, report: Report) -> Source:
    entry = resolve_model(name, lambda *progress: report(Progress(*progress)))
    return Source(entry, open_gguf(entry.path))


def open_target(name: str, report: Report) -> Source:
    target = open_source(name, report)
    model_weights(target.file)
    return target


def can_see(file: GgufFile) -> bool:
    """Given a vision tower."""
    return file.metadata.string("general.architecture") in IMAGE_FAMILIES and kind_of(file) == Kind.MODEL


def make_policy(options: EngineOptions) -> Policy:
    if not 0 <= (options.draft_len or 0) <= MAX_DRAFTS:
        raise LocalspecError(f"--draft-len must be from 0 to {MAX_DRAFTS}, not {options.draft_len}.")
    if (options.draft_max or 0) < 0:
        raise LocalspecError(f"--draft-max must be at least 0, not {options.draft_max}.")
    if options.draft_max is not None and options.draft_len is not None:
        raise LocalspecError("--draft-len turns off the policy that --draft-max caps. Give one or the other.")
    if options.draft == "none" and (options.draft_len or options.draft_max):
        raise LocalspecError("A draft length needs a drafter, but --draft is none. Leave out one of them.")
    return Policy(MAX_DRAFTS if options.draft_max is None else min(options.draft_max, MAX_DRAFTS), options.draft_len)


def drafters_are_optional(draft: str) -> bool:
    """Those that the catalogue, the model's folder or its own file offers, as against those that --draft names."""
    return draft == "auto"


def drafter_warning(name: str, cause: object) -> str:
    return f"The drafter {name} is left out, so replies may be slower. {cause}"


def draft_names(draft: str, entry: ResolvedModel, file: GgufFile) -> list[str]:
    if draft == "auto":
        return [*[MTP] * embeds_mtp(file), *entry.drafts, Lookup.name]
    return [] if draft == "none" else [name.strip() for name in draft.split(",")]


def open_files(options: EngineOptions, report: Report = lambda _: None, left_out: Collection[str] = ()) -> ModelFiles:
    """The target, and the drafters that --draft asks for, but for those in `left_out`."""
    target = open_target(options.model, report)  # a file that is no model is refused before its drafters are fetched
    tokenizer = Tokenizer(target.file.metadata)
    draft, embedded, vocabulary = options.draft, embeds_mtp(target.file), tokenizer.vocabulary
    names = draft_names(draft, target.entry, target.file)
    if any(name in ("", "auto", "none") for name in names):
        raise LocalspecError(f"--draft takes auto, none, or a comma list of lookup, mtp and models, not {draft!r}.")

    sources: dict[str, DraftSource] = {}
    warnings = []
    for name in dict.fromkeys(name for name in names if name not in (Lookup.name, *left_out)):
        try:
            if name != MTP:
                if not (options.fetch_drafters or is_on_disk(name)):
                    raise LocalspecError(f"It is not on this disk. Run: localspec pull {target.entry.name}")
                source = _open_draft(name, vocabulary, report)
            elif embedded:
                source = DraftSource(MTP, Kind.MTP, target.file)
            else:
                source = _side_head(target, vocabulary, report)
            if draft == "auto" and source.name == MTP and MTP in sources:
                continue  # a side file repeats the embedded head
            if source.name in sources or source.name == Lookup.name:
                raise LocalspecError(f"Two drafters would be called {source.name}. Leave one out, or rename its file.")
            sources[source.name] = source
        except USER_ERRORS as error:
            if not drafters_are_optional(draft):
                raise
            warnings.append(drafter_warning(name, error))
    files = ModelFiles(target, tokenizer, list(sources.values()), Lookup.name in names, tuple(warnings))
    try:
        return _with_vision(files, options, report)
    except USER_ERRORS as error:
        if options.mmproj_choice != "auto":
            raise
        return files.without_vision(error)


def _with_vision(files: ModelFiles, options: EngineOptions, report: Report) -> ModelFiles:
    name, choice = files.target.entry.name, options.mmproj_choice
    if not can_see(files.target.file):
        cause = f"localspec has no vision tower for {name}. Use a model of Qwen3.5 or later, such as qwen3.8-27b."
        if choice in ("auto", "none"):
            return replace(files, no_vision=cause)
        raise LocalspecError(f"--mmproj cannot be used: {cause}")
    if choice == "none":
        return replace(files, no_vision=f"{name} was loaded without its vision tower. Start it without --no-mmproj.")
    path = find_mmproj(files.target.entry, choice, lambda *step: report(Progress(*step)), fetch=options.fetch_drafters)
    if path is None:
        return replace(files, no_vision=_why_no_tower(files.target.entry))
    return replace(files, vision=open_vision(path, files.target.file, files.tokenizer))


def open_vision(path: Path, model: GgufFile, tokenizer: Tokenizer) -> VisionSource:
    weights = model_weights(model)
    tower = VisionTower(open_gguf(path), weights.size("embedding_length"))
    ids = [each for each in tokenizer.split_at_special("".join(IMAGE_TOKENS)) if isinstance(each, int)]
    if len(ids) != len(IMAGE_TOKENS):
        raise weights.refusal(f"lacks the tokens of an image: {', '.join(IMAGE_TOKENS)}")
    if len(weights.metadata.integers(key := weights.key("rope.dimension_sections"), list[int]())) < 3:
        raise weights.refusal(f"lacks {key}, which places an image's tokens")
    return VisionSource(tower, ImageTokens(*ids))


def _why_no_tower(model: ResolvedModel) -> str:
    if model.mmproj == "none":
        cause = f'{model.name} has mmproj = "none" in models.toml. Remove that'
    elif isinstance(model.source, Path) and not model.mmproj:
        cause = f"No vision tower was found for {model.name}. Put its mmproj file beside it"
    else:
        cause = f"No vision tower of {model.name} is on this disk. Fetch it with 'localspec pull {model.name}'"
    return f"{cause}, or name one with --mmproj FILE, and start it again."


def _open_draft(name: str, target: Vocabulary, report: Report) -> DraftSource:
    source = open_source(name, report)
    kind = kind_of(source.file)
    if difference := target.first_difference(Vocabulary(source.file.metadata)):
        raise LocalspecError(
            f"{source.file.path} cannot draft for this model, as their vocabularies differ: {difference}.\n"
            "Use a draft model of the same family, or --draft lookup."
        )
    is_mtp = kind in (Kind.MTP, Kind.ASSISTANT)  # as llama.cpp counts them
    return DraftSource(MTP if is_mtp else source.entry.name, kind, source.file, portable_name(name))


def _side_head(target: Source, vocabulary: Vocabulary, report: Report) -> DraftSource:
    for name in sorted(target.entry.drafts, key=lambda name: MTP not in name.lower()):  # fetches the likeliest first
        if (source := _open_draft(name, vocabulary, report)).name == MTP:
            return source
    raise LocalspecError(
        f"{target.file.path} has no MTP head. Use a file that embeds one, or give --draft the path of its mtp-*.gguf."
    )
