"""From a --device value to a device."""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from localspec.backends.capacity import LinkSpeed, Transport
from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import Device
from localspec.backends.gpu.checks.ladder import CheckedCluster
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel.link_test import try_link
from localspec.backends.gpu.runtime.cards import KINDS, choose_card, find_card, open_driver, survey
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
    vendor, indexes = _cards(name, warn)
    if split_options == SplitOptions("layer") and len(indexes) < 2:  # llama.cpp's default: one device has every layer
        split_options = None
    if split_options and len(indexes) != 2:
        raise LocalspecError("--split and --tensor-split need two cards, as in --device hip:0,1.")
    if vendor:
        split_options = split_options or SplitOptions(one_will_do=kind == "auto")
        return _open_cards(vendor, indexes[:most_cards], threads, kernels == "safe", split_options, tested, warn)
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
    vendor, indexes = _cards(name, warn)
    if name.lower() == "auto" and not vendor:
        raise LocalspecError("This needs a graphics card, and none can be used. Run localspec doctor to see why.")
    if not vendor or (name.lower() != "auto" and len(indexes) > 1):
        raise LocalspecError(f"This needs one graphics card, such as hip:0, not {name!r}.")
    return choose_card(survey(vendor), indexes[0])


def _cards(name: str, warn: Callable[[str], None]) -> tuple[Kind | None, Sequence[int | None]]:
    """Their vendor and indexes, by rank. auto is the best card, and the largest other one of its vendor."""
    if name.lower() == "auto":
        if (best := find_card(warn)) is None:
            return None, ()
        others = sorted(survey(best[0]).usable(), key=lambda card: -card.total_bytes)
        return best[0], [best[1], *(card.index for card in others if card.index != best[1])][:2]
    kind, _, detail = name.lower().partition(":")
    vendor = next((each for each in KINDS if each == kind), None)
    if vendor is None or not detail:
        return vendor, [None]
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})?", detail):
        raise LocalspecError(
            f"Unknown device '{kind}:{detail}'. Give one card's number or two, as in hip:0 or hip:0,1."
        )
    indexes = list(map(int, detail.split(",")))
    if len(set(indexes)) < len(indexes):
        raise LocalspecError(f"{kind}:{detail} names one card twice. Name two different cards.")
    return vendor, indexes


def _open_cards(
    kind: Kind,
    indexes: Sequence[int | None],
    threads: int,
    safe: bool,
    split_options: SplitOptions,
    tested: bool,
    warn: Callable[[str], None],
) -> Device:
    # Replicated ops must give the same bits on every card, so all take rank 0's variants.
    variants = variants_for(choose_card(survey(kind), indexes[0]), safe)

    def open_card(rank: int) -> GpuDevice:
        return GpuDevice(open_driver(kind, indexes[rank]), threads, variants, safe=safe)

    transport: Transport = "safe" if safe else "fast"
    speed = _USUAL_LINK_SPEED
    if tested and len(indexes) > 1 and split_options.split != "layer":
        link = try_link(open_card, safe_kernels=safe)
        transport, speed = link.way, link.speeds[link.way]
        if link.why_not_fast:
            warn(f"Two cards use the {link.way} exchange, which is slower than the fast one: {link.why_not_fast}.")
    cards = map(open_card, range(len(indexes)))
    return CheckedCluster(cards, split_options, transport=transport, link_speed=speed, warn=warn)
