"""Records the programs of a target and its drafters, and loads them on a device."""

from dataclasses import dataclass

from localspec.backends.device import Device
from localspec.engine.events import ModelInfo, Progress
from localspec.engine.loading import Report, Source, choose_context, drafter_names, open_draft, open_source
from localspec.engine.requests import EngineOptions, Sampling
from localspec.engine.sampling import SamplerSetup
from localspec.engine.session import Session
from localspec.models.families import read_model
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Matrix
from localspec.program.round_state import RoundState
from localspec.speculation.draft_model import DraftModel
from localspec.speculation.drafter import Drafter
from localspec.speculation.lookup import Lookup
from localspec.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Assembly:
    info: ModelInfo
    target: Source
    tokenizer: Tokenizer
    state: RoundState
    session: Session


def assemble(options: EngineOptions, device: Device, report: Report) -> Assembly:
    target = open_source(options.model, report)
    context = choose_context(options.context, target)
    layout = CacheLayout(context, options.cache_type_k, options.cache_type_v)
    model = read_model(target.file, layout)
    tokenizer = Tokenizer(target.file.metadata)
    state = RoundState(model.vocabulary, context)

    drafters: list[Drafter] = []
    drafts: list[Source] = []
    for name in drafter_names(options.draft, target.entry):
        if name == Lookup.name:
            drafters.append(Lookup(device, state.tokens))
        else:
            drafts.append(draft := open_draft(name, tokenizer.vocabulary, report))
            drafters.append(DraftModel(draft.entry.name, read_model(draft.file, layout), device, state))

    session = Session(model, drafters, device, state, layout)
    programs = [*session.programs, *(program for drafter in drafters for program in drafter.programs)]
    device.load(programs, lambda done, total: report(Progress("load", target.entry.name, done, total)))
    session.forget()
    SamplerSetup(state.sampler, Sampling(), {}).start_round(device, 0, certain_drafts=False)
    for drafter in drafters:
        drafter.warm_up(context)
    info = ModelInfo(
        name=target.entry.name,
        path=target.file.path,
        device=device.description,
        threads=device.threads,
        context=context,
        drafters=tuple(drafter.name for drafter in drafters),
        draft_paths=tuple(draft.file.path for draft in drafts),
        file_bytes=sum(source.file.size_bytes for source in (target, *drafts)),
        pass_bytes=sum(matrix.weight.data.size for op in session.programs[-1].ops for matrix in op.operands(Matrix)),
        cache_bytes_per_token=layout.bytes_per_token,
    )
    return Assembly(info, target, tokenizer, state, session)
