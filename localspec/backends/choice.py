"""From a --device value to a device."""

from collections.abc import Callable
from importlib.util import find_spec

from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import Device
from localspec.backends.gpu.cards import KINDS, find_card, open_driver
from localspec.backends.gpu.driver import Kind
from localspec.backends.host import default_threads
from localspec.errors import LocalspecError

MAX_THREADS = 512


def open_device(
    name: str, threads: int | None = None, kernels: str = "fast", warn: Callable[[str], None] = lambda _: None
) -> Device:
    """`warn` hears of a card that auto had to pass over."""
    if kernels not in ("fast", "safe"):
        raise LocalspecError(f"--kernels takes fast or safe, not {kernels!r}.")
    if threads is None:
        threads = default_threads()
    if not 1 <= threads <= MAX_THREADS:
        raise LocalspecError(f"The number of threads must be from 1 to {MAX_THREADS}, not {threads}.")
    kind, _, detail = name.lower().partition(":")
    if name.lower() == "auto":
        if card := find_card(warn):
            return _open_card(*card, threads, kernels == "safe")
        kind = "cpu"
    for vendor in KINDS:
        if kind == vendor:
            return _open_card(vendor, _card_index(name, detail), threads, kernels == "safe")
    if kind not in ("cpu", "torch"):
        raise LocalspecError(f"Unknown device {name!r}. Use auto, cpu, hip:N, cuda:N or torch[:DEVICE].")
    if kernels == "safe":
        raise LocalspecError("--kernels safe is for a GPU, and none is in use. The CPU's are --device cpu:portable.")
    if kind == "cpu":
        return CpuDevice.for_instruction_set(detail or None, threads)
    if find_spec("torch") is None:
        raise LocalspecError("--device torch needs PyTorch, which is not installed. Run: pip install torch")
    from localspec.backends.reference.device import ReferenceDevice

    return ReferenceDevice(detail or "cpu", threads)


def _card_index(name: str, detail: str) -> int | None:
    if "," in detail:
        raise LocalspecError(f"{name} names several cards, and this version of localspec runs on one. Name one.")
    if detail and not (detail.isascii() and detail.isdigit() and len(detail) < 9):
        raise LocalspecError(f"Unknown device {name!r}. Give the card's number, as in hip:0.")
    return int(detail) if detail else None


def _open_card(kind: Kind, index: int | None, threads: int, safe: bool) -> Device:
    from localspec.backends.gpu.device import GpuDevice

    return GpuDevice(open_driver(kind, index), threads, safe=safe)
