"""Records the programs of a target and its drafters, and loads them on a device."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from localspec.backends.device import HOST, Device, DeviceFaultError, Usage
from localspec.backends.routed import RoutedDevice
from localspec.engine.events import ModelInfo, Progress
from localspec.engine.loading.memory import SHORTEST_DEFAULT_CONTEXT, MemoryUse, Place, host_budget
from localspec.engine.loading.sources import (
    DraftSource,
    Report,
    Source,
    check_context,
    drafter_warning,
    drafters_are_optional,
    open_drafters,
    open_source,
)
from localspec.engine.programs import ModelPrograms
from localspec.engine.requests import EngineOptions
from localspec.engine.runner import ModelRunner
from localspec.errors import USER_ERRORS, DeviceLostError, LocalspecError
from localspec.gguf.reader import GgufTensor
from localspec.models.decoder import Decoder
from localspec.models.families import Kind, model_weights, read_dflash, read_model, read_mtp
from localspec.models.rotary import longest_context
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS
from localspec.program.planner import plan_memory, weight_bytes_read
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.attached import DFlashDrafter, MtpDrafter, ring_rows
from localspec.speculation.draft_model import DraftModel
from localspec.speculation.drafter import DamagedDrafterError, Drafter
from localspec.speculation.lookup import Lookup
from localspec.text.tokenizer.tokenizer import Tokenizer

HOST_CONTEXT = 65536  # the most that a CPU gets unasked: it would take hours to read more


@dataclass(frozen=True)
class Assembly:
    info: ModelInfo
    target: Source
    tokenizer: Tokenizer
    programs: ModelPrograms
    memory: MemoryUse
    drafts: Sequence[DraftSource]
    host_tables: Collection[GgufTensor]  # which passes on the host read as the file stores them


def assemble(options: EngineOptions, device: Device, report: Report, reopen: Callable[[], Device] | None) -> Assembly:
    """`reopen` closes the device and gives a new one, since a device loads only once."""
    planner = _Planner(options, report)
    assembly = planner.plan(device)
    if not assembly.memory.fits:
        raise LocalspecError(assembly.memory.refusal())
    try:
        _load(assembly, device, report)
    except USER_ERRORS as error:
        of_the_device = isinstance(error, DeviceFaultError | DeviceLostError)
        if of_the_device or not (reopen and planner.optional and assembly.drafts):
            raise
        for source in assembly.drafts:
            planner.leave_out(source, error)
    else:
        return planner.warmed_up(assembly, device)
    # A device does not say whose weights it refused. If the fault is the model's, this fails again.
    device = reopen()
    _load(assembly := planner.plan(device), device, report)
    return planner.warmed_up(assembly, device)


def plan(options: EngineOptions, device: Device, report: Report, left_out: Collection[str] = ()) -> Assembly:
    """All but the loading, and but the drafters in `left_out`."""
    return _Planner(options, report, left_out).plan(device)


def _load(assembly: Assembly, device: Device, report: Report) -> None:
    """Afterwards nothing is read from the files, so what becomes of them does not matter."""
    for tensor in assembly.host_tables:
        tensor.keep_in_memory()
    name = assembly.info.name
    device.load(assembly.programs.all, lambda done, total: report(Progress("load", name, done, total)))
    for file in (assembly.target.file, *(source.file for source in assembly.drafts)):
        file.require_unchanged()


def default_context(in_catalogue: int | None, longest: int, on_card: bool) -> int:
    """Before memory has its say."""
    if in_catalogue is not None and in_catalogue < longest:
        return in_catalogue
    return longest if on_card else min(longest, HOST_CONTEXT)


class _Planner:
    """Opens the files once. An optional drafter that fails at any step is left out, with a warning."""

    def __init__(self, options: EngineOptions, report: Report, left_out: Collection[str] = ()) -> None:
        self._options, self.optional = options, drafters_are_optional(options.draft)
        self._warnings: list[str] = []
        self._target = target = open_source(options.model, report)
        model_weights(target.file)  # a file that is no model is refused before its drafters are fetched
        self._tokenizer = Tokenizer(target.file.metadata)
        self._drafts, self._lookup = open_drafters(
            options, target, self._tokenizer.vocabulary, report, self._warnings.append, left_out
        )

    def leave_out(self, source: DraftSource, cause: object) -> None:
        self._drafts = [each for each in self._drafts if each is not source]
        self._warnings.append(drafter_warning(source.name, cause))

    def plan(self, device: Device) -> Assembly:
        may_leave_out = self.optional and self._drafts
        try:
            assembly = self._sized(device, self._drafts)
        except USER_ERRORS:
            if not may_leave_out:
                raise
            self._sized(device, [])  # raises what is the model's own fault
            assembly = self._with_usable_drafters(device)
        else:
            if may_leave_out and not assembly.memory.fits and self._sized(device, []).memory.fits:
                assembly = self._with_usable_drafters(device)
        self._require_side_drafter(device)
        return self._described(assembly)

    def warmed_up(self, assembly: Assembly, device: Device) -> Assembly:
        """A drafter that is left out now keeps its memory, but never runs."""
        runner, drafters = ModelRunner(device, assembly.programs), assembly.programs.drafters
        for drafter in list(drafters):
            try:
                drafter.warm_up(runner, runner.start_scratch([0]), assembly.info.context)
            except DamagedDrafterError as error:
                if not self.optional:
                    raise
                self.leave_out(next(each for each in self._drafts if each.name == drafter.name), error)
                drafters.remove(drafter)
        return self._described(assembly)

    def _with_usable_drafters(self, device: Device) -> Assembly:
        """Tries each in turn, beside those before it."""
        for source in self._drafts:
            try:
                memory = self._sized(device, self._drafts[: self._drafts.index(source) + 1]).memory
            except USER_ERRORS as error:
                self.leave_out(source, error)
            else:
                if not memory.fits:
                    self.leave_out(source, memory.refusal())
        return self._sized(device, self._drafts)

    def _require_side_drafter(self, device: Device) -> None:
        if isinstance(device, RoutedDevice) and not any(source.kind == Kind.MODEL for source in self._drafts):
            cause = "MTP and DFlash read the target's states, so they stay with it."
            raise LocalspecError(
                f"--device-draft moves a draft model, and none is loaded. {' '.join(self._warnings) or cause}"
            )

    def _described(self, assembly: Assembly) -> Assembly:
        info = replace(
            assembly.info,
            drafters=tuple(drafter.name for drafter in assembly.programs.drafters),
            drafter_files=tuple({each.kind.name.lower(): each.file.path for each in reversed(self._drafts)}.items()),
            warnings=tuple(self._warnings),
        )
        return replace(assembly, info=info)

    def _sized(self, device: Device, drafts: Sequence[DraftSource]) -> Assembly:
        """Without -c, the context shrinks until it fits."""
        if self._options.context is not None:
            return self._record(device, drafts, self._options.context)
        longest = longest_context(model_weights(self._target.file))
        assembly = self._record(device, drafts, default_context(self._target.entry.context, longest, device.on_card))
        # A layer split moves with the size of the cache, so one step may not be enough.
        while (shorter := max(assembly.memory.longest_fitting(), SHORTEST_DEFAULT_CONTEXT)) < assembly.info.context:
            assembly = self._record(device, drafts, shorter)
        return assembly

    def _record(self, device: Device, drafts: Sequence[DraftSource], context: int) -> Assembly:
        options, target = self._options, self._target
        longest, cache_types = check_context(context, target), (options.cache_type_k, options.cache_type_v)
        layout = CacheLayout(context, *cache_types)
        model = read_model(target.file, layout)
        state = StepBuffers(model.vocabulary, context)
        drafters = [_drafter(source, model, device, state, layout) for source in drafts]
        if self._lookup:
            drafters.append(Lookup())
        programs = ModelPrograms(model, drafters, state, layout, device.prefill_rows)

        own = {model.embedding.tensor, *(source.tensor for source in plan_memory([programs.verify]).matrices)}
        tables = _host_tables(device, programs)
        places = [Place.of(_with_tables(usage, tables), layout, own) for usage in device.usage(programs.all)]
        side_files = [source.file for source in drafts if source.file is not target.file]
        info = ModelInfo(
            name=target.entry.name,
            path=target.file.path,
            device=device.description,
            threads=device.threads,
            context=context,
            drafters=(),  # see _described()
            file_bytes=sum(file.size_bytes for file in (target.file, *side_files)),
            pass_bytes=weight_bytes_read(programs.verify),
            cache_bytes_per_token=layout.page_bytes // PAGE_TOKENS,
            memory_bytes=sum(place.total_bytes for place in places),
        )
        memory = MemoryUse(places, context, cache_types, longest, host_budget(options.cache_ram, places))
        return Assembly(info, target, self._tokenizer, programs, memory, drafts, tables)


def _drafter(source: DraftSource, target: Decoder, device: Device, state: StepBuffers, layout: CacheLayout) -> Drafter:
    rows = ring_rows(device.prefill_rows)
    match source.kind:
        case Kind.MTP:
            return MtpDrafter(source.name, read_mtp(source.file, target, layout, rows), state, device.prefill_rows)
        case Kind.DFLASH:
            return DFlashDrafter(
                source.name, read_dflash(source.file, target, layout, rows), state, device.prefill_rows
            )
        case Kind.MODEL:
            drafter = DraftModel(source.name, read_model(source.file, layout), state, device.prefill_rows)
            if isinstance(device, RoutedDevice):
                device.put_on_side(drafter.programs)
            return drafter


def _host_tables(device: Device, programs: ModelPrograms) -> set[GgufTensor]:
    """A card uploads its tables, and every device packs its own copy of a matrix."""
    side = device.side if isinstance(device, RoutedDevice) else device
    drafting = {program for each in programs.drafters if isinstance(each, DraftModel) for program in each.programs}
    on_host = [program for program in programs.all if not (side if program in drafting else device).on_card]
    return {table.tensor for table in plan_memory(on_host).tables}


def _with_tables(usage: Usage, tables: Collection[GgufTensor]) -> Usage:
    sizes = Counter({tensor: tensor.data.size for tensor in tables})
    return replace(usage, weights=Counter(usage.weights) + sizes) if usage.place == HOST else usage
