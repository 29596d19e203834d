"""From a --device value to a device."""

from collections.abc import Callable
from importlib.util import find_spec

from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import Device
from localspec.backends.host import default_threads
from localspec.errors import LocalspecError

MAX_THREADS = 512


def open_device(
    name: str, threads: int | None = None, kernels: str = "fast", warn: Callable[[str], None] = lambda _: None
) -> Device:
    if kernels not in ("fast", "safe"):
        raise LocalspecError(f"--kernels takes fast or safe, not {kernels!r}.")
    if threads is None:
        threads = default_threads()
    if not 1 <= threads <= MAX_THREADS:
        raise LocalspecError(f"The number of threads must be from 1 to {MAX_THREADS}, not {threads}.")
    kind, _, detail = name.lower().partition(":")
    if kind == "cpu" or name.lower() == "auto":
        return CpuDevice.for_instruction_set(detail or None, threads)
    if kind == "torch":
        if find_spec("torch") is None:
            raise LocalspecError("--device torch needs PyTorch, which is not installed. Run: pip install torch")
        from localspec.backends.reference.device import ReferenceDevice

        return ReferenceDevice(detail or "cpu", threads)
    if kind in ("hip", "cuda"):
        raise LocalspecError(f"This version of localspec has no {kind} back end. Use --device cpu.")
    raise LocalspecError(f"Unknown device {name!r}. Use auto, cpu or torch[:DEVICE].")
