"""What Linux says of the cards, before any runtime is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from localspec.backends.gpu.runtime.driver import Kind

ROOT = Path("/")

INTEGRATED_ARCHITECTURES = frozenset(
    ("gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103")
) | {f"gfx115{step}" for step in range(10)}

_AMD, _NVIDIA, _DISPLAY_CLASS = "0x1002", "0x10de", "0x03"
_NAVI_4 = {"0x7550": "gfx1201", "0x7551": "gfx1201", "0x7590": "gfx1200"}  # RX 9070 (XT), R9700, RX 9060 XT


@dataclass(frozen=True)
class AmdGpu:
    architecture: str
    render_node: str | None  # None if the kernel's compute driver has not taken the card


def amd_gpus() -> list[AmdGpu]:
    """Those that amdkfd lists, and any supported card that is on the bus but not among them."""
    gpus = []
    for node in sorted((ROOT / "sys/class/kfd/kfd/topology/nodes").glob("*/properties")):
        properties = dict(line.partition(" ")[::2] for line in _read(node).splitlines())
        if version := int(properties.get("gfx_target_version") or 0):
            architecture = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            gpus.append(AmdGpu(architecture, f"dev/dri/renderD{properties.get('drm_render_minor')}"))
    on_the_bus = {_NAVI_4.get(_read(device / "device")) for device in _display_devices(_AMD)}
    unlisted = on_the_bus - {gpu.architecture for gpu in gpus}
    return gpus + [AmdGpu(architecture, None) for architecture in sorted(filter(None, unlisted))]


def may_have_card(kind: Kind) -> bool:
    """False if loading the runtime, which is slow, would be in vain."""
    if kind == "cuda":
        return has_nvidia_card() or is_wsl() or (ROOT / "dev/nvidiactl").exists()
    if gpus := amd_gpus():
        return any(gpu.architecture not in INTEGRATED_ARCHITECTURES for gpu in gpus)
    return is_wsl() or (ROOT / "dev/kfd").exists()


def has_nvidia_card() -> bool:
    return bool(_display_devices(_NVIDIA))


def is_wsl() -> bool:
    return (ROOT / "dev/dxg").exists()


def access_problem(gpu: AmdGpu) -> str | None:
    """Why this process cannot reach the card, and the cure."""
    if gpu.render_node is None:
        return (
            f"The amdgpu driver has not taken the {gpu.architecture} card.\n"
            "Use Linux 6.14 or later with current linux-firmware, or AMD's amdgpu-dkms; sudo dmesg gives the reason."
        )
    if missing := next((node for node in ("dev/kfd", gpu.render_node) if not (ROOT / node).exists()), None):
        return f"/{missing} is missing.\nStart a container with: --device /dev/kfd --device /dev/dri"
    if node := forbidden_node(gpu):
        # systemd's user manager starts the service, and many desktops' terminals too. It takes its groups once, and
        # outlives a login if it lingers or another session is open.
        return (
            f"You may not open /{node}.\nRun: sudo usermod -aG render,video $USER, then reboot. A new login is not "
            "enough for the service, which keeps its old groups until a reboot or: "
            f"sudo systemctl restart user@{os.getuid()}.service (that ends a desktop session)."
        )
    return None


def forbidden_node(gpu: AmdGpu) -> str | None:
    """A device file of the card that is there, but that this process may not open."""
    nodes = [node for node in ("dev/kfd", gpu.render_node) if node and (ROOT / node).exists()]
    return next((node for node in nodes if not os.access(ROOT / node, os.R_OK | os.W_OK)), None)


def suspends_when_idle() -> bool:
    return _read(ROOT / "sys/module/amdgpu/parameters/runpm") not in ("", "0")


def _display_devices(vendor: str) -> list[Path]:
    devices = (ROOT / "sys/bus/pci/devices").glob("*")
    return [
        each for each in devices if _read(each / "vendor") == vendor and _read(each / "class")[:4] == _DISPLAY_CLASS
    ]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
