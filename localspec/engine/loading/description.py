"""What `show` says of a model, from its entry and its file's header."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from localspec.engine.loading.sources import can_see, draft_names, open_vision
from localspec.errors import LocalspecError
from localspec.gguf.pooling import PoolingType, pooling_of
from localspec.gguf.reader import GgufFile, open_gguf
from localspec.hub.catalogue import Entry
from localspec.hub.installed import file_on_disk
from localspec.hub.installed_mmproj import mmproj_on_disk
from localspec.hub.inventory import origin_of
from localspec.hub.other_runners.search import find_others
from localspec.hub.quantization import named_quantization, stored_quantization
from localspec.hub.resolve import ResolvedModel, look_up, resolve_model
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.hub.sampling_defaults import sampling_defaults
from localspec.models.families import Kind, embeds_mtp, kind_of, read_model
from localspec.program.cache_layout import CacheLayout
from localspec.text.formats.choice import knows_thinking
from localspec.text.templates.template import ChatTemplate
from localspec.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Description:
    name: str
    path: str | None  # None if it is not on this disk. Then only its entry is described.
    origin: str
    repository: str | None
    size_bytes: int | None
    quantization: str | None
    default_context: int | None
    drafters: list[str]
    sampling: Mapping[str, float]
    sampling_without_thinking: Mapping[str, float]  # where it differs
    options: Mapping[str, str | int]
    system: str | None
    aliases: list[str]
    architecture: str | None = None
    parameters: int | None = None
    context: int | None = None  # the longest that it was made for
    embedding_length: int | None = None
    mmproj: str | None = None  # the file of its vision tower
    vision_problem: str | None = None  # why a tower that is here is not used
    capabilities: list[str] = field(default_factory=list)
    template: str | None = None
    problem: str | None = None  # why it cannot be loaded


def describe(name: str) -> Description:
    others = find_others()
    shown, entry = look_up(name, others)
    source = entry.source
    # Resolving a path downloads nothing, and says what is wrong with it.
    path = resolve_model(name).path if isinstance(source, Path) else file_on_disk(source, others)
    if path is None and entry == Entry(source):
        raise LocalspecError(f"{shown} is not on this disk. Download it with: localspec pull {shown}")
    found = Description(
        name=shown,
        path=None,
        origin=origin_of(source, path, others),
        repository=None if isinstance(source, Path) else str(source.repo),
        size_bytes=entry.size_bytes,
        quantization=named_quantization(shown, source, path),
        default_context=entry.context,
        drafters=list(entry.drafts),
        sampling=entry.sampling,
        sampling_without_thinking=entry.sampling_without_thinking,
        options=entry.options,
        system=entry.system,
        aliases=list(entry.aliases),
    )
    return _with_file(found, ResolvedModel(**vars(entry), name=shown, path=path)) if path else found


def _with_file(found: Description, model: ResolvedModel) -> Description:
    file = open_gguf(model.path)
    metadata, architecture = file.metadata, file.metadata.string("general.architecture")
    found = replace(
        found,
        path=str(file.path),
        size_bytes=file.size_bytes,
        quantization=found.quantization or stored_quantization(file),
        architecture=architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        context=metadata.integer(f"{architecture}.context_length", None),
        embedding_length=metadata.integer(f"{architecture}.embedding_length", None),
        template=metadata.string("tokenizer.chat_template", None),
    )
    try:
        return _with_abilities(found, model, file)
    except LocalspecError as error:
        return replace(found, problem=str(error))


def _with_abilities(found: Description, model: ResolvedModel, file: GgufFile) -> Description:
    if kind_of(file) != Kind.MODEL:
        return replace(found, capabilities=["drafter"])
    embeds = pooling_of(file.metadata) != PoolingType.NONE
    read_model(file, CacheLayout(1), embedding=embeds)
    if embeds:
        return replace(found, capabilities=["embedding"])

    template_file = str(model.options.get("chat_template_file", ""))
    tokenizer = Tokenizer(file.metadata, lazy=True)
    template = ChatTemplate(file.metadata, tokenizer, template_file).source
    try:
        if can_see(file) and (tower := mmproj_on_disk(model, model.path, find_others())):
            open_vision(tower, file, tokenizer)
            found = replace(found, mmproj=str(tower))
    except LocalspecError as error:
        found = replace(found, vision_problem=str(error))
    thinks = knows_thinking(template)
    # Tools are described in the system prompt to a model whose template does not know them.
    has = {"completion": True, "chat": template, "tools": template, "thinking": thinks, "mtp": embeds_mtp(file)}
    has["vision"] = found.mmproj
    usual = {name: each.default for name, each in SAMPLER_SETTINGS.items()}
    thinking, not_thinking = ({**usual, **each} for each in sampling_defaults(model, file.metadata))
    return replace(
        found,
        capabilities=[name for name, present in has.items() if present],
        drafters=draft_names(str(model.options.get("draft", "auto")), model, file),
        sampling=thinking,
        sampling_without_thinking={
            key: value for key, value in not_thinking.items() if thinks and value != thinking[key]
        },
        template=template or None,
    )
