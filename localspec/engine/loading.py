"""From options to open model files: the target, and the draft models that may speak for it."""

from collections.abc import Callable
from dataclasses import dataclass

from localspec.engine.events import Progress
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.files.gguf_file import GgufFile, open_gguf
from localspec.files.resolve import ResolvedModel, resolve_model
from localspec.models.families import supported_weights
from localspec.models.rotary import longest_context
from localspec.speculation.lookup import Lookup
from localspec.speculation.policy import MAX_DRAFTS, Policy
from localspec.text.vocabulary import Vocabulary

DEFAULT_CONTEXT = 8192

Report = Callable[[Progress], None]


@dataclass(frozen=True)
class Source:
    entry: ResolvedModel
    file: GgufFile


def open_source(name: str, report: Report) -> Source:
    entry = resolve_model(name, lambda *progress: report(Progress(*progress)))
    return Source(entry, open_gguf(entry.path))


def choose_context(asked: int | None, target: Source) -> int:
    longest = longest_context(supported_weights(target.file))
    if asked is None:
        asked = target.entry.context or min(longest, DEFAULT_CONTEXT)
    if not 2 <= asked <= longest:
        raise LocalspecError(f"The context of {target.entry.name} must be from 2 to {longest:,} tokens, not {asked:,}.")
    return asked


def make_policy(options: EngineOptions) -> Policy:
    for flag, length in (("--draft-max", options.draft_max), ("--draft-len", options.draft_len)):
        if length is not None and not 0 <= length <= MAX_DRAFTS:
            raise LocalspecError(f"{flag} must be from 0 to {MAX_DRAFTS}, not {length}.")
    if options.draft_max is not None and options.draft_len is not None:
        raise LocalspecError("--draft-len turns off the policy that --draft-max caps. Give one or the other.")
    if options.draft == "none" and (options.draft_len or options.draft_max):
        raise LocalspecError("A draft length needs a drafter, but --draft is none. Leave out one of them.")
    return Policy(MAX_DRAFTS if options.draft_max is None else options.draft_max, options.draft_len)


def drafter_names(draft: str, target: ResolvedModel) -> list[str]:
    if draft == "auto":
        return [*target.drafts, Lookup.name]
    names = [] if draft == "none" else [name.strip() for name in draft.split(",")]
    if any(name in ("", "auto", "none") for name in names):
        raise LocalspecError(f"--draft takes auto, none, or a comma list of lookup and models, not {draft!r}.")
    return list(dict.fromkeys(names))


def open_draft(name: str, target: Vocabulary, report: Report) -> Source:
    source = open_source(name, report)
    if difference := target.first_difference(Vocabulary.from_metadata(source.file.metadata)):
        raise LocalspecError(
            f"{source.file.path} cannot draft for this model, as their vocabularies differ: {difference}.\n"
            "Use a draft model of the same family, or --draft lookup."
        )
    return source
