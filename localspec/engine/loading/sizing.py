"""Chooses the context, the slots and the optional drafters by what fits."""

import functools
from collections.abc import Callable

from localspec.backends.capacity import HOST, Capacities
from localspec.engine.loading.memory import MemoryUse
from localspec.engine.loading.sources import drafter_warning, drafters_are_optional
from localspec.engine.requests import EngineOptions
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.program.batch import MAX_SEQUENCES

SHORTEST_DEFAULT_CONTEXT = 4096
HOST_CONTEXT = 65536  # the most that a CPU gets unasked: it would take hours to prefill more

Names = tuple[str, ...]


def default_context(in_catalogue: int | None, longest: int, capacities: Capacities) -> int:
    """Before it is shortened to fit."""
    if in_catalogue is not None and in_catalogue < longest:
        return in_catalogue
    return min(longest, HOST_CONTEXT) if capacities.ranks[0].memory == HOST else longest


def choose_sizes(
    options: EngineOptions,
    drafters: Names,
    context: int,
    memory_at: Callable[[Names, int, int], MemoryUse],
    warn: Callable[[str], None],
) -> tuple[Names, int, int]:
    """The drafters to keep, the context and the slots. Without -c, the context is `context`, shortened until it fits.

    Slots that the user did not ask for give way first, so what fits with one loads, and with the same drafters.
    """
    if not 1 <= options.parallel <= MAX_SEQUENCES:
        raise LocalspecError(f"-np must be from 1 to {MAX_SEQUENCES}, not {options.parallel}.")

    @functools.cache
    def chosen(parallel: int) -> tuple[Names, MemoryUse, list[str]]:
        warnings: list[str] = []
        names, memory = _drafters_and_memory(
            options, drafters, context, lambda names, context: memory_at(names, context, parallel), warnings.append
        )
        return names, memory, warnings

    def settles(parallel: int) -> bool:
        names, memory, _ = chosen(parallel)
        if memory.swaps:  # which fewer slots would not cure
            return True
        return memory.fits and (names == drafters or names == chosen(1)[0])

    fewest = 1 if options.shrink_parallel else options.parallel
    parallel = next(filter(settles, range(options.parallel, fewest, -1)), fewest)
    names, memory, warnings = chosen(parallel)
    if parallel < options.parallel and memory.fits:
        warn(
            f"There is memory to serve {parallel} request{'s' * (parallel > 1)} at a time, not {options.parallel}. "
            f"Use a shorter -c for more, or -np {parallel} to accept this."
        )
    for warning in warnings:
        warn(warning)
    return names, memory.context, parallel


def _drafters_and_memory(
    options: EngineOptions,
    drafters: Names,
    context: int,
    memory_at: Callable[[Names, int], MemoryUse],
    warn: Callable[[str], None],
) -> tuple[Names, MemoryUse]:
    @functools.cache
    def sized(names: Names) -> MemoryUse:
        if options.context is not None:
            return memory_at(names, options.context)
        memory = memory_at(names, context)
        # A layer split moves with the size of the KV cache, so one step may not be enough.
        while (shorter := max(memory.longest_fitting(), SHORTEST_DEFAULT_CONTEXT)) < memory.context:
            memory = memory_at(names, shorter)
        return memory

    def problem(names: Names) -> BaseException | str | None:
        try:
            return None if sized(names).fits else sized(names).refusal()
        except USER_ERRORS as error:
            return error

    # sized(()) raises what is the model's own fault. If the model does not fit even alone, the refusal counts all.
    found = drafters and drafters_are_optional(options.draft) and problem(drafters)
    if found and (sized(()).fits or isinstance(found, BaseException)):
        offered, drafters = drafters, ()
        for name in offered:
            if cause := problem((*drafters, name)):
                warn(drafter_warning(name, cause))
            else:
                drafters += (name,)
    return drafters, sized(drafters)
