"""Whether a build of llama.cpp is a fair peer on this machine."""

import re
from dataclasses import dataclass
from pathlib import Path

# Linux's name for each instruction set that changes llama.cpp's speed, and llama.cpp's own.
_PEER_NAMES = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


@dataclass(frozen=True)
class PeerBuild:
    build: str
    features: tuple[str, ...]  # its instruction sets and build options, as it names them
    warnings: tuple[str, ...]


def assess_build(build: str, server_log: str, machine_flags: set[str]) -> PeerBuild:
    line = re.search(r"system_info:.*", server_log)
    features = tuple(dict.fromkeys(re.findall(r"\b([A-Z][A-Z0-9_]+) = 1\b", line[0]))) if line else ()
    if not features:
        return PeerBuild(build, (), ("llama.cpp did not name its instruction sets, so it may not be a fair peer.",))
    missing = [name for flag, name in _PEER_NAMES.items() if flag in machine_flags and name not in features]
    if "AVX512_VNNI" in features:
        missing = [name for name in missing if name != "AVX_VNNI"]  # the wider form does the same work
    warning = f"This llama.cpp does not use {', '.join(missing)}, which this machine has: the ratios flatter localspec."
    return PeerBuild(build, features, (warning,) if missing else ())


def machine_flags() -> set[str]:
    """The CPU's feature flags; empty without /proc/cpuinfo."""
    cpuinfo = Path("/proc/cpuinfo")
    line = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return set(line[1].split()) if line else set()
