"""From a --device value to a device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

from localspec.backends.capacity import MAX_CARDS, LinkSpeed
from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import Device
from localspec.backends.gpu.checks.ladder import CheckedCluster
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel.link_test import surest_transport, try_link
from localspec.backends.gpu.runtime.cards import choose_card, find_card, named_cards, open_driver, survey
from localspec.backends.gpu.runtime.driver import Card, Kind
from localspec.backends.gpu.tuning_file import variants_for
from localspec.backends.host import default_threads
from localspec.backends.placement import SplitOptions
from localspec.errors import LocalspecError

MAX_THREADS = 512
_USUAL_LINK_SPEED = LinkSpeed(15e-6, 0.1e-9)  # for plans, which try nothing on the cards


def open_device(
    name: str,
    threads: int | None = None,
    kernels: str = "fast",
    warn: Callable[[str], None] = lambda _: None,
    split_options: SplitOptions | None = None,
    *,
    tested: bool = True,
    most_cards: int | None = None,
) -> Device:
    """`warn` is called for each card, kernel or link that is passed over. Planning needs no `tested` link."""
    if kernels not in ("fast", "safe"):
        raise LocalspecError(f"--kernels takes fast or safe, not {kernels!r}.")
    threads = thread_count(threads)
    kind, _, detail = name.lower().partition(":")
    named = _cards(name, warn)
    if len(named) > MAX_CARDS:
        raise LocalspecError(f"--device names {len(named)} cards, and localspec runs on up to {MAX_CARDS}.")
    if split_options == SplitOptions("layer") and len(named) < 2:  # llama.cpp's default: one device has every layer
        split_options = None
    if split_options:
        split_options.check(len(named), "as in --device hip:0,1")
    if named:
        split_options = split_options or SplitOptions(one_will_do=kind == "auto")
        cards = [choose_card(survey(vendor), index) for vendor, index in named[:most_cards]]
        return _open_cards(cards, threads, kernels == "safe", split_options, tested, warn)
    if kind not in ("cpu", "torch") and name.lower() != "auto":
        raise LocalspecError(f"Unknown device {name!r}. Use auto, cpu, hip:N, hip:N,M, cuda:N or torch[:DEVICE].")
    if kernels == "safe":
        raise LocalspecError("--kernels safe is for a GPU, and none is in use. The CPU's are --device cpu:portable.")
    if kind != "torch":
        return CpuDevice.for_instruction_set(detail or None, threads)
    if find_spec("torch") is None:
        raise LocalspecError("--device torch needs PyTorch, which is not installed. Run: pip install torch")
    from localspec.backends.reference.device import ReferenceDevice

    return ReferenceDevice(detail or "cpu", threads)


def thread_count(asked: int | None) -> int:
    threads = default_threads() if asked is None else asked
    if not 1 <= threads <= MAX_THREADS:
        raise LocalspecError(f"The number of threads must be from 1 to {MAX_THREADS}, not {threads}.")
    return threads


def one_card(name: str, warn: Callable[[str], None]) -> Card:
    named = _cards(name, warn)
    if name.lower() == "auto" and not named:
        raise LocalspecError("This needs a graphics card, and none can be used. Run localspec doctor to see why.")
    if not named or (name.lower() != "auto" and len(named) > 1):
        raise LocalspecError(f"This needs one graphics card, such as hip:0, not {name!r}.")
    vendor, index = named[0]
    return choose_card(survey(vendor), index)


def _cards(name: str, warn: Callable[[str], None]) -> Sequence[tuple[Kind, int | None]]:
    """By rank. auto is the best card, and the largest other one of its vendor."""
    if name.lower() != "auto":
        return named_cards(name)
    if (best := find_card(warn)) is None:
        return []
    others = sorted(survey(best[0]).usable(), key=lambda card: -card.total_bytes)
    return [best, *((card.kind, card.index) for card in others if card.index != best[1])][:2]


def _open_cards(
    cards: Sequence[Card],
    threads: int,
    safe: bool,
    split_options: SplitOptions,
    tested: bool,
    warn: Callable[[str], None],
) -> Device:
    # A tensor split's replicated ops must give the same bits on every card. So all take rank 0's variants, too.
    if len({card.architecture if card.kind == "cuda" else card.kind for card in cards}) > 1:
        if split_options.split == "tensor":
            raise LocalspecError(
                "Cards of two vendors, or NVIDIA's of two architectures, round differently, so they cannot split by "
                "tensors.\nUse --split layer."
            )
        split_options = replace(split_options, split="layer")
    variants, transport, speed = variants_for(cards[0], safe), surest_transport(cards), _USUAL_LINK_SPEED
    # Only a tensor split has a choice of transports, and cards that differ get one only if it is asked for.
    alike = len({card.compute_units for card in cards}) == 1
    if len(cards) > 1 and transport == "safe" and (split_options.split == "tensor" if split_options.split else alike):
        if tested:
            link = try_link(cards, safe_kernels=safe)
            transport, speed = link.way, link.speeds[link.way]
            if link.why_not_fast:
                warn(f"The cards use the {link.way} exchange, which is slower than the fast one: {link.why_not_fast}.")
        elif not safe:
            transport = "fast"
    devices = (GpuDevice(open_driver(card.kind, card.index), threads, variants, safe=safe) for card in cards)
    return CheckedCluster(devices, split_options, transport=transport, link_speed=speed, warn=warn)
