"""Chooses the context and the optional drafters by what fits."""

import functools
from collections.abc import Callable

from localspec.backends.capacity import HOST, Capacities
from localspec.engine.loading.memory import MemoryUse
from localspec.engine.loading.sources import drafter_warning, drafters_are_optional
from localspec.engine.requests import EngineOptions
from localspec.errors import USER_ERRORS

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
    memory_at: Callable[[Names, int], MemoryUse],
    warn: Callable[[str], None],
) -> tuple[Names, int]:
    """The drafters to keep, and the context. Without -c, that is `context`, shortened until it fits."""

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
    return drafters, sized(drafters).context
