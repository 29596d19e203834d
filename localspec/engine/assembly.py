"""Records the programs of a target and its drafters, and loads them on a device."""

from collections.abc import Collection
from dataclasses import dataclass

from localspec.backends.device import Device
from localspec.backends.routed import RoutedDevice
from localspec.engine.events import ModelInfo, Progress
from localspec.engine.loading import DraftSource, Report, Source, check_context, open_drafters, open_source
from localspec.engine.memory import SHORTEST_DEFAULT_CONTEXT, MemoryUse, Place, host_budget
from localspec.engine.requests import EngineOptions, Sampling
from localspec.engine.sampling import SamplerSetup
from localspec.engine.session import Session
from localspec.errors import LocalspecError
from localspec.models.decoder import Decoder
from localspec.models.families import Kind, model_weights, read_dflash, read_model, read_mtp
from localspec.models.rotary import longest_context
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS
from localspec.program.planner import plan_memory, weight_bytes_read
from localspec.program.round_state import RoundState
from localspec.speculation.attached import DFlashDrafter, MtpDrafter, ring_rows
from localspec.speculation.draft_model import DraftModel
from localspec.speculation.drafter import Drafter
from localspec.speculation.lookup import Lookup
from localspec.text.tokenizer import Tokenizer

HOST_CONTEXT = 65536  # the most that a CPU gets unasked: it would take hours to read more


@dataclass(frozen=True)
class Assembly:
    info: ModelInfo
    target: Source
    tokenizer: Tokenizer
    state: RoundState
    layout: CacheLayout
    session: Session
    memory: MemoryUse


def assemble(options: EngineOptions, device: Device, report: Report) -> Assembly:
    assembly = plan(options, device, report)
    if not assembly.memory.fits:
        raise LocalspecError(assembly.memory.refusal())
    session, name = assembly.session, assembly.info.name
    device.load(session.programs, lambda done, total: report(Progress("load", name, done, total)))
    session.forget()
    SamplerSetup(assembly.state.sampler, Sampling(), {}).start_round(device, 0, certain_drafts=False)
    for drafter in session.drafters:
        drafter.warm_up(assembly.info.context)
    return assembly


def plan(options: EngineOptions, device: Device, report: Report, left_out: Collection[str] = ()) -> Assembly:
    """All but the loading, and but the drafters in `left_out`. Without -c, the context shrinks until it fits."""
    planner = _Planner(options, device, report, left_out)
    if options.context is not None:
        return planner.record(options.context)
    longest = longest_context(model_weights(planner.target.file))
    assembly = planner.record(default_context(planner.target.entry.context, longest, device.on_card))
    # A layer split moves with the size of the cache, so one step may not be enough.
    while (shorter := max(assembly.memory.longest_fitting(), SHORTEST_DEFAULT_CONTEXT)) < assembly.info.context:
        assembly = planner.record(shorter)
    return assembly


def default_context(in_catalogue: int | None, longest: int, on_card: bool) -> int:
    """Before memory has its say."""
    if in_catalogue is not None and in_catalogue < longest:
        return in_catalogue
    return longest if on_card else min(longest, HOST_CONTEXT)


class _Planner:
    def __init__(self, options: EngineOptions, device: Device, report: Report, left_out: Collection[str]) -> None:
        self._options, self._device = options, device
        self.target = target = open_source(options.model, report)
        model_weights(target.file)  # a file that is no model is refused before its drafters are fetched
        self._tokenizer = Tokenizer(target.file.metadata)
        self._drafts, self._lookup = open_drafters(options.draft, target, self._tokenizer.vocabulary, report, left_out)
        if isinstance(device, RoutedDevice) and not any(source.kind == Kind.MODEL for source in self._drafts):
            raise LocalspecError(
                "--device-draft moves a draft model, and none is loaded. MTP and DFlash read the target's states, so "
                "they stay with it."
            )

    def record(self, context: int) -> Assembly:
        options, device, target = self._options, self._device, self.target
        longest, cache_types = check_context(context, target), (options.cache_type_k, options.cache_type_v)
        layout = CacheLayout(context, *cache_types)
        model = read_model(target.file, layout)
        state = RoundState(model.vocabulary, context)
        drafters = [self._drafter(source, model, state, layout) for source in self._drafts]
        if self._lookup:
            drafters.append(Lookup(device, state.tokens))
        session = Session(model, drafters, device, state, layout, self._tokenizer.vocabulary.stop_ids)

        own = {model.embedding.tensor, *(source.tensor for source in plan_memory([session.verify_program]).matrices)}
        places = [Place.of(usage, layout, own) for usage in device.usage(session.programs)]
        session.host_budget = host_budget(options.cache_ram, places)
        side_files = [source.file for source in self._drafts if source.file is not target.file]
        info = ModelInfo(
            name=target.entry.name,
            path=target.file.path,
            device=device.description,
            threads=device.threads,
            context=context,
            drafters=tuple(drafter.name for drafter in drafters),
            file_bytes=sum(file.size_bytes for file in (target.file, *side_files)),
            pass_bytes=weight_bytes_read(session.verify_program),
            cache_bytes_per_token=layout.page_bytes // PAGE_TOKENS,
            drafter_files=tuple({each.kind.name.lower(): each.file.path for each in reversed(self._drafts)}.items()),
            memory_bytes=sum(place.total_bytes for place in places),
        )
        memory = MemoryUse(places, context, cache_types, longest, session.host_budget)
        return Assembly(info, target, self._tokenizer, state, layout, session, memory)

    def _drafter(self, source: DraftSource, target: Decoder, state: RoundState, layout: CacheLayout) -> Drafter:
        device, rows = self._device, ring_rows(self._device)
        match source.kind:
            case Kind.MTP:
                return MtpDrafter(source.name, read_mtp(source.file, target, layout, rows), device, state)
            case Kind.DFLASH:
                return DFlashDrafter(source.name, read_dflash(source.file, target, layout, rows), device, state)
            case Kind.MODEL:
                drafter = DraftModel(source.name, read_model(source.file, layout), device, state)
                if isinstance(device, RoutedDevice):
                    device.put_on_side(drafter.programs)
                return drafter
