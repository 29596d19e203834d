"""From the options that name devices to one device."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from localspec.backends.capacity import MAX_CARDS, Capacities
from localspec.backends.choice import open_device
from localspec.backends.device import Device
from localspec.backends.gpu.capacity import empty_r9700s
from localspec.backends.placement import SplitOptions
from localspec.backends.routed import RoutedDevice
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError


def open_devices(options: EngineOptions, warn: Callable[[str], None], *, tested: bool = True) -> Device:
    main = open_device(options.device, options.threads, options.kernels, warn, _split_options(options), tested=tested)
    if options.device_draft is None:
        return main
    with ExitStack() as on_failure:
        on_failure.callback(main.close)
        draft = _open_draft_device(options.device_draft, options, warn)
        on_failure.pop_all()
    return RoutedDevice(main, draft)


def survey_devices(
    options: EngineOptions, warn: Callable[[str], None], cards: int | None
) -> tuple[Capacities, SplitOptions]:
    """What planning needs, with nothing left open. `cards` is a number of empty R9700s, in place of --device."""
    if cards is None:
        with closing(open_devices(options, warn, tested=False)) as device:
            return device.capacities(), device.split_options
    split_options, draft = _split_options(options), None
    if not 1 <= cards <= MAX_CARDS or options.device != "auto":
        raise LocalspecError(f"--cards takes 1 to {MAX_CARDS}, in place of --device.")
    if split_options:
        split_options.check(cards, "as in --cards 2")
    if options.device_draft is not None:
        with closing(_open_draft_device(options.device_draft, options, warn)) as device:
            [draft] = device.capacities().ranks
    return replace(empty_r9700s(cards), draft=draft), split_options or SplitOptions()


def _open_draft_device(name: str, options: EngineOptions, warn: Callable[[str], None]) -> Device:
    if (name := name.lower()) == "auto" or "," in name:
        raise LocalspecError(f"--device-draft takes one device, such as cpu or hip:1, not {name!r}.")
    return open_device(name, options.threads, options.kernels if name.startswith(("hip", "cuda")) else "fast", warn)


def _split_options(options: EngineOptions) -> SplitOptions | None:
    split = options.split and options.split.lower()
    if split not in (None, "tensor", "layer"):
        raise LocalspecError(f"--split takes tensor or layer, not {options.split!r}.")
    if options.tensor_split is None:
        return SplitOptions("tensor" if split == "tensor" else "layer") if split else None
    try:
        shares = [float(share) for share in options.tensor_split.replace("/", ",").split(",")]
    except ValueError:
        shares = []
    if not (len(shares) > 1 and min(shares) > 0 and math.isfinite(sum(shares))):
        raise LocalspecError(f"--tensor-split takes the cards' shares, such as 3,1, not {options.tensor_split!r}.")
    if split != "tensor":
        return SplitOptions("layer", shares)
    if len(set(shares)) > 1:
        raise LocalspecError("--split tensor shares evenly. An uneven --tensor-split goes with --split layer.")
    return SplitOptions("tensor", shares)
