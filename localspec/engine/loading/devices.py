"""From the options that name devices to one device."""

import math
from collections.abc import Callable
from contextlib import ExitStack

from localspec.backends.choice import open_device
from localspec.backends.device import Device
from localspec.backends.gpu.parallel.placement import AbsentCards, DeviceOptions
from localspec.backends.routed import RoutedDevice
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError


def open_devices(
    options: EngineOptions, warn: Callable[[str], None], absent_cards: int | None = None, *, tested: bool = True
) -> Device:
    """With `absent_cards`, that many R9700s stand in for --device, and can only be planned for."""
    device_options = _device_options(options)
    if absent_cards is None:
        main = open_device(options.device, options.threads, options.kernels, warn, device_options, tested=tested)
    elif absent_cards not in (1, 2) or options.device != "auto":
        raise LocalspecError("--cards takes 1 or 2, in place of --device.")
    elif absent_cards == 1 and device_options:
        raise LocalspecError("--split and --tensor-split need two cards. Use --cards 2, or leave them out.")
    else:
        main = AbsentCards(absent_cards, device_options)
    if options.device_draft is None:
        return main
    with ExitStack() as on_failure:
        on_failure.callback(main.close)
        name = options.device_draft.lower()
        if name == "auto" or "," in name:
            raise LocalspecError(f"--device-draft takes one device, such as cpu or hip:1, not {name!r}.")
        kernels = options.kernels if name.startswith(("hip", "cuda")) else "fast"
        side = open_device(name, options.threads, kernels, warn, tested=tested)
        on_failure.pop_all()
    return RoutedDevice(main, side)


def _device_options(options: EngineOptions) -> DeviceOptions | None:
    split = options.split and options.split.lower()
    if split not in (None, "tensor", "layer"):
        raise LocalspecError(f"--split takes tensor or layer, not {options.split!r}.")
    if options.tensor_split is None:
        return DeviceOptions("tensor" if split == "tensor" else "layer") if split else None
    if split == "tensor":
        raise LocalspecError("--split tensor gives each card half. --tensor-split goes with --split layer.")
    try:
        first, second = map(float, options.tensor_split.replace("/", ",").split(","))
    except ValueError:
        first = second = 0
    if not (first > 0 and second > 0 and math.isfinite(first + second)):
        raise LocalspecError(f"--tensor-split takes the two cards' shares, such as 3,1, not {options.tensor_split!r}.")
    return DeviceOptions("layer", (first, second))
