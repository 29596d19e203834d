"""What sysfs says of a card and its driver. Every file is named here, so no serial number or identifier is read."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from localspec.backends.gpu.runtime import libraries, system
from localspec.backends.gpu.runtime.driver import Card

_SETTINGS = (
    *("vendor", "device", "subsystem_vendor", "subsystem_device", "revision", "vbios_version", "fw_version/*_version"),
    *("power_dpm_force_performance_level", "pp_dpm_sclk", "pp_dpm_mclk", "hwmon/hwmon*/power1_cap*"),
)
_SENSORS = ("freq[12]_input", "power1_average", "power1_input", "temp[123]_input")  # Hz, microwatts, millidegrees
_MODULE_FILES = ("version", *(f"parameters/{name}" for name in ("runpm", "mes_log_enable", "lockup_timeout")))
_BOOT_OPTION = re.compile(r"(?<!\S)(?:amdgpu\.\w+|(?:amd_|intel_)?iommu(?:\.\w+)?|pcie_aspm|pci)=\S+")


@dataclass(frozen=True)
class Hardware:
    bar_bytes: int | None  # the largest window on the card's memory
    links: list[str]  # from the processor to the card, which has a switch of its own; the slowest counts
    settings: dict[str, str]
    amdgpu: dict[str, str]
    boot_options: list[str]


def sysfs_folder(card: Card) -> Path:
    return (system.ROOT / "sys/bus/pci/devices" / libraries.load(card.kind).bus_address(card)).resolve()


def hardware_of(device: Path) -> Hardware:
    regions = [line.split() for line in _files(device, "resource").get("resource", "").splitlines()]
    sizes = [int(end, 16) + 1 - int(start, 16) for start, end, _ in regions if int(end, 16)]
    hops = (_files(each, "*_link_speed", "*_link_width") for each in (*reversed(device.parents), device))
    link = "{current_link_speed} x{current_link_width} (at most {max_link_speed} x{max_link_width})"
    return Hardware(
        bar_bytes=max(sizes, default=None),
        links=[link.format_map(hop) for hop in hops if len(hop) == 4],
        settings=_files(device, *_SETTINGS),
        amdgpu=_files(system.ROOT / "sys/module/amdgpu", *_MODULE_FILES),
        boot_options=_BOOT_OPTION.findall(_files(system.ROOT / "proc", "cmdline").get("cmdline", "")),
    )


def sensors_of(device: Path) -> dict[str, str]:
    return _files(device, *(f"hwmon/hwmon*/{name}" for name in _SENSORS))


def _files(folder: Path, *patterns: str) -> dict[str, str]:
    texts = {}
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern))):
        with suppress(OSError):  # a driver refuses what its card lacks
            texts[path.name] = path.read_text(errors="replace").strip()
    return texts
