"""Records the programs of a target and its drafters, and places them. Both `fit` and loading use this one plan."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from localspec.backends.capacity import HOST, Capacities
from localspec.backends.placement import Placement, SplitOptions, plan
from localspec.engine.images.programs import TowerPrograms
from localspec.engine.loading.memory import FileEstimate, MemoryBreakdown, MemoryUse
from localspec.engine.loading.sizing import choose_sizes, default_context
from localspec.engine.loading.sources import DraftSource, ModelFiles
from localspec.engine.programs import ModelPrograms
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.models.decoder import Decoder
from localspec.models.families import (
    Kind,
    model_weights,
    read_assistant,
    read_dflash,
    read_draft_model,
    read_model,
    read_mtp,
)
from localspec.models.rotary import longest_context
from localspec.program.cache_layout import CacheLayout
from localspec.program.planner import plan_memory
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.assistant import AssistantDrafter
from localspec.speculation.attached import DFlashDrafter, MtpDrafter
from localspec.speculation.draft_model import DraftModel
from localspec.speculation.drafter import Drafter
from localspec.speculation.lookup import Lookup


@dataclass(frozen=True)
class ModelPlan:
    files: ModelFiles  # without the drafters that were left out
    programs: ModelPrograms
    placement: Placement
    memory: MemoryUse
    tower: TowerPrograms | None = None


def plan_model(
    options: EngineOptions,
    files: ModelFiles,
    capacities: Capacities,
    split_options: SplitOptions,
    absent_drafters: Mapping[str, FileEstimate] | None = None,
) -> ModelPlan:
    """The plan may not fit: see its `memory`. Drafters that are not on disk count by their estimates."""
    absent, longest = absent_drafters or {}, longest_context(model_weights(files.target.file))
    if options.gpu_layers is not None and capacities.ranks[0].memory != HOST:
        _require_every_layer(options.gpu_layers, files.target.file.metadata)

    @functools.lru_cache(1)
    def planned(names: tuple[str, ...], context: int, parallel: int) -> ModelPlan:
        if not 2 <= context <= longest:
            name = files.target.entry.name
            raise LocalspecError(f"The context of {name} must be from 2 to {longest:,} tokens, not {context:,}.")
        kept = replace(files, drafts=[source for source in files.drafts if source.name in names])
        sized = replace(options, parallel=parallel)
        programs = record_model(sized, kept, context, capacities.ranks[0].prefill_rows)
        drafting = [program for drafter in programs.drafters if drafter.standalone for program in drafter.programs]
        placement, target = plan(programs.all, capacities, split_options, drafting), plan_memory([programs.verify])
        weights = {each.tensor for each in target.matrices} | {each.tensor for each in target.tables}
        places = [MemoryBreakdown.of(*memory, programs.layout, weights) for memory in placement.memories()]
        estimates = [absent[name] for name in names if name in absent]
        return ModelPlan(kept, programs, placement, MemoryUse.of(sized, places, context, longest, estimates))

    names = (*(source.name for source in files.drafts), *absent)
    context = default_context(files.target.entry.context, longest, capacities)
    warnings = list(files.warnings)
    found = planned(*choose_sizes(options, names, context, lambda *sizes: planned(*sizes).memory, warnings.append))
    if capacities.draft and not any(drafter.standalone for drafter in found.programs.drafters):
        cause = " ".join(warnings) or "MTP and DFlash read the target's states, so they stay with it."
        raise LocalspecError(f"--device-draft moves a draft model, and none is loaded. {cause}")
    return replace(found, files=replace(found.files, warnings=tuple(warnings)))


def _require_every_layer(on_card: int, metadata: Metadata) -> None:
    family = metadata.string("general.architecture")
    layers = metadata.integer(f"{family}.block_count") - metadata.integer(f"{family}.nextn_predict_layers", 0)
    if on_card < layers:
        raise LocalspecError(
            f"-ngl {on_card} would leave some of the {layers} layers on the CPU, which localspec does not do.\n"
            "Leave it out, and see what fits with localspec fit."
        )


def record_model(options: EngineOptions, files: ModelFiles, context: int, prefill_rows: int) -> ModelPrograms:
    layout = CacheLayout(context, options.cache_type_k, options.cache_type_v, options.parallel, prefill_rows)
    model = read_model(files.target.file, layout)
    buffers = StepBuffers(model.vocabulary, context, options.parallel)
    drafters = [_drafter(source, model, buffers, layout) for source in files.drafts]
    drafters += [Lookup()] * files.lookup
    return ModelPrograms(model, drafters, buffers, layout, logits_all=options.logits_all, images=bool(files.vision))


def _drafter(source: DraftSource, target: Decoder, buffers: StepBuffers, layout: CacheLayout) -> Drafter:
    layout.owner, rows = source.name, layout.prefill_rows
    match source.kind:
        case Kind.MTP:
            return MtpDrafter(source.name, read_mtp(source.file, target, layout), buffers, layout, rows)
        case Kind.DFLASH:
            return DFlashDrafter(source.name, read_dflash(source.file, target, layout), buffers, rows)
        case Kind.MODEL:
            model = read_draft_model(source.file, layout)  # whose windows may lower the rows of a prefill
            return DraftModel(source.name, model, buffers, layout.prefill_rows)
        case Kind.ASSISTANT:
            return AssistantDrafter(source.name, read_assistant(source.file, target), buffers, layout)
