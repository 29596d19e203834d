"""What fills in where the user is silent: a model's entry for the options, and a server's flags for a request."""

from dataclasses import replace
from typing import Any

from localspec.engine.requests import Chat, EngineOptions, Request
from localspec.hub.resolve import look_up

# An option that the user gives also sets aside the entry's options that were chosen to go with its value.
_SETS_ASIDE = {
    "device": ("kernels", "split", "tensor_split", "device_draft", "expert_vram"),
    "n_cpu_moe": ("expert_vram",),
    "draft": ("draft_max", "draft_len", "device_draft"),
    "draft_max": ("draft_len",),
    "draft_len": ("draft_max",),
    "image_min_tokens": ("image_max_tokens",),
    "image_max_tokens": ("image_min_tokens",),
    "split": ("tensor_split",),
    "tensor_split": ("split",),
}
_THINKING_VARIABLES = ("enable_thinking", "reasoning_effort")


def with_entry(options: EngineOptions) -> EngineOptions:
    """With the loading options of the model's entry in models.toml. Applying it again changes nothing."""
    chosen = options.chosen
    taken = chosen.union(*(_SETS_ASIDE.get(name, ()) for name in chosen))
    values: dict[str, Any] = {
        key: value for key, value in look_up(options.model)[1].options.items() if key not in taken
    }
    if values.get("draft") == "none" and chosen & {"draft_max", "draft_len"}:
        del values["draft"]
    if options.parallel == 1:  # only a server has use for more slots
        values.pop("parallel", None)
    return replace(options, **values, shrink_parallel=options.shrink_parallel and "parallel" not in values)


def request_with(request: Request, defaults: Request, system: str | None) -> Request:
    """The sampler's settings are not merged here, as they are one more layer of the model's defaults."""
    prompt, biases = request.prompt, {**defaults.sampling.logit_bias, **request.sampling.logit_bias}
    return replace(
        request,
        prompt=chat_with(prompt, defaults, system) if isinstance(prompt, Chat) else prompt,
        sampling=replace(request.sampling, logit_bias=biases),
        max_tokens=defaults.max_tokens if request.max_tokens is None else request.max_tokens,
        stop=request.stop or defaults.stop,
        ignore_eos=request.ignore_eos or defaults.ignore_eos,
    )


def chat_with(chat: Chat, defaults: Request, system: str | None) -> Chat:
    """A request that says how to think, in either of the two ways, overrides both ways of the defaults."""
    usual = defaults.prompt if isinstance(defaults.prompt, Chat) else Chat(())
    own = {name: value for name, value in chat.variables.items() if value is not None}
    variables, effort = dict(usual.variables), chat.effort
    if effort is not None or "reasoning_effort" in own:
        variables = {name: value for name, value in variables.items() if name not in _THINKING_VARIABLES}
    else:
        effort = usual.effort
    brings_system = bool(chat.messages) and chat.messages[0]["role"] in ("system", "developer")
    opening = [] if system is None or brings_system else [{"role": "system", "content": system}]
    return replace(
        chat,
        messages=[*opening, *chat.messages],
        effort=effort,
        thinking_budget=usual.thinking_budget if chat.thinking_budget is None else chat.thinking_budget,
        variables=variables | own,
    )
