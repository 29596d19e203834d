"""Loads a plan on a device, and warms its drafters up."""

from collections.abc import Callable
from dataclasses import replace

from localspec.backends.device import Device, DeviceFaultError
from localspec.engine.events import ModelInfo, Progress
from localspec.engine.loading.offloading import plan_with_experts
from localspec.engine.loading.planning import ModelPlan
from localspec.engine.loading.sources import ModelFiles, Report, drafters_are_optional
from localspec.engine.loading.vision import with_vision
from localspec.engine.requests import EngineOptions
from localspec.engine.runner import ModelRunner
from localspec.errors import USER_ERRORS, DeviceLostError, LocalspecError
from localspec.program.operands import PAGE_TOKENS
from localspec.program.planner import weight_bytes_read
from localspec.speculation.drafter import DamagedDrafterError

# Any two models that fit each other count on alike, mostly from the first token.
_TRIAL_TEXT, _TRIAL_ROUNDS = "1 2 3", 10


def load_model(
    options: EngineOptions, files: ModelFiles, device: Device, report: Report, reopen: Callable[[], Device] | None
) -> tuple[ModelPlan, ModelInfo]:
    """`reopen` closes the device and gives a new one, since a device loads only once.

    An optional drafter that fails at any step is left out, with a warning. Afterwards nothing is read from the files.
    """
    plan = with_vision(options, plan_with_experts(options, files, device.capacities(), device.split_options))
    files, optional = plan.files, drafters_are_optional(options.draft)
    if not plan.memory.fits:
        raise LocalspecError(plan.memory.refusal())
    try:
        device.load(plan.placement, lambda done, total: report(Progress("load", files.target.entry.name, done, total)))
        for file in files.all:
            file.require_unchanged()
    except USER_ERRORS as error:
        if isinstance(error, DeviceFaultError | DeviceLostError) or not (reopen and optional and files.drafts):
            raise
        files = files.without([source.name for source in files.drafts], error)
    else:
        return _warmed_up(plan, device, optional)
    # A device does not say whose weights it refused. If the fault is the model's, this fails again.
    return load_model(options, files, reopen(), report, None)


def _warmed_up(plan: ModelPlan, device: Device, optional: bool) -> tuple[ModelPlan, ModelInfo]:
    """A drafter that is left out now keeps its memory, but never runs."""
    programs, files, runner = plan.programs, plan.files, ModelRunner(device, plan.programs)
    for drafter in list(programs.drafters):
        try:
            drafter.warm_up(runner, runner.start_scratch([0]), plan.memory.context)
            if drafter.standalone and not drafter.eager:  # a request could try it only by catching up on its prompt
                prompt = files.tokenizer.encode(_TRIAL_TEXT, add_special=True, parse_special=False)
                if prompt and len(prompt) + _TRIAL_ROUNDS <= plan.memory.context:
                    drafter.trial = runner.try_out(drafter, prompt, _TRIAL_ROUNDS)
        except DamagedDrafterError as error:
            if not optional:
                raise
            files = files.without([drafter.name], error)
            programs.drafters.remove(drafter)
    share = plan.memory.resident_experts
    caching = "" if share is None else f", {share:.0%} of the experts in VRAM"
    return replace(plan, files=files), ModelInfo(
        name=files.target.entry.name,
        path=files.target.file.path,
        device=device.description + caching,  # loading may have stepped down
        threads=device.threads,
        context=plan.memory.context,
        drafters=tuple(drafter.name for drafter in programs.drafters),
        drafter_files=tuple({each.kind.name.lower(): each.file.path for each in reversed(files.drafts)}.items()),
        drafter_sources={each.name: each.given for each in files.drafts},
        file_bytes=sum(file.size_bytes for file in plan.files.all),
        pass_bytes=weight_bytes_read(programs.verify),
        cache_bytes_per_token=programs.layout.page_bytes // PAGE_TOKENS,
        memory_bytes=plan.memory.total_bytes,
        parallel=programs.layout.slots,
        warnings=files.warnings,
    )
