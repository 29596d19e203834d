"""Records the programs of a target and its drafters, and loads them on a device."""

from collections.abc import Sequence
from dataclasses import dataclass

from localspec.backends.device import Device
from localspec.engine.events import ModelInfo, Progress
from localspec.engine.loading import (
    DraftSource,
    Report,
    Source,
    choose_context,
    host_budget,
    open_drafters,
    open_source,
)
from localspec.engine.requests import EngineOptions, Sampling
from localspec.engine.sampling import SamplerSetup
from localspec.engine.session import Session
from localspec.models.decoder import Decoder
from localspec.models.families import Kind, read_dflash, read_model, read_mtp
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS
from localspec.program.planner import weight_bytes_read
from localspec.program.round_state import RoundState
from localspec.speculation.attached import DFlashDrafter, MtpDrafter, ring_rows
from localspec.speculation.draft_model import DraftModel
from localspec.speculation.drafter import Drafter
from localspec.speculation.lookup import Lookup
from localspec.text.tokenizer import Tokenizer

_SHORTEST_DEFAULT_CONTEXT = 4096
_RESERVED_BYTES = 1 << 30  # that a context which nobody asked for leaves to the desktop


@dataclass(frozen=True)
class Assembly:
    info: ModelInfo
    target: Source
    tokenizer: Tokenizer
    state: RoundState
    session: Session


def assemble(options: EngineOptions, device: Device, report: Report) -> Assembly:
    assembly = plan(options, device, report)
    session, name = assembly.session, assembly.info.name
    device.load(session.programs, lambda done, total: report(Progress("load", name, done, total)))
    session.forget()
    SamplerSetup(assembly.state.sampler, Sampling(), {}).start_round(device, 0, certain_drafts=False)
    for drafter in session.drafters:
        drafter.warm_up(assembly.info.context)
    return assembly


def plan(options: EngineOptions, device: Device, report: Report) -> Assembly:
    """All but the loading. Without -c, the context shrinks until it fits."""
    target = open_source(options.model, report)
    context = choose_context(options.context, target)
    tokenizer = Tokenizer(target.file.metadata)
    drafts, lookup = open_drafters(options.draft, target, tokenizer.vocabulary, report)
    assembly = _record(options, device, target, tokenizer, drafts, lookup, context)
    if options.context is None and context > _SHORTEST_DEFAULT_CONTEXT:
        lacking = _RESERVED_BYTES - device.memory_left(assembly.session.programs)
        if lacking > 0:
            fitting = (context - lacking // max(1, assembly.info.cache_bytes_per_token) - 1) // 1024 * 1024
            return _record(options, device, target, tokenizer, drafts, lookup, max(fitting, _SHORTEST_DEFAULT_CONTEXT))
    return assembly


def _record(
    options: EngineOptions,
    device: Device,
    target: Source,
    tokenizer: Tokenizer,
    drafts: Sequence[DraftSource],
    lookup: bool,
    context: int,
) -> Assembly:
    layout = CacheLayout(context, options.cache_type_k, options.cache_type_v)
    model = read_model(target.file, layout)
    state = RoundState(model.vocabulary, context)
    drafters = [_drafter(source, model, device, state, layout) for source in drafts]
    if lookup:
        drafters.append(Lookup(device, state.tokens))
    budget = host_budget(options.cache_ram)
    session = Session(model, drafters, device, state, layout, budget, tokenizer.vocabulary.stop_ids)
    side_files = [source.file for source in drafts if source.file is not target.file]
    info = ModelInfo(
        name=target.entry.name,
        path=target.file.path,
        device=device.description,
        threads=device.threads,
        context=context,
        drafters=tuple(drafter.name for drafter in drafters),
        draft_paths=tuple(file.path for file in side_files),
        file_bytes=sum(file.size_bytes for file in (target.file, *side_files)),
        pass_bytes=weight_bytes_read(session.verify_program),
        cache_bytes_per_token=layout.page_bytes // PAGE_TOKENS,
    )
    return Assembly(info, target, tokenizer, state, session)


def _drafter(source: DraftSource, target: Decoder, device: Device, state: RoundState, layout: CacheLayout) -> Drafter:
    match source.kind:
        case Kind.MODEL:
            return DraftModel(source.name, read_model(source.file, layout), device, state)
        case Kind.MTP:
            return MtpDrafter(source.name, read_mtp(source.file, target, layout, ring_rows(device)), device, state)
        case Kind.DFLASH:
            network = read_dflash(source.file, target, layout, ring_rows(device))
            return DFlashDrafter(source.name, network, device, state)
