"""Opens the prefix cache's tier on disk, under namespaces that bind its entries to all that decides their bytes."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

from localspec.backends.device import Device
from localspec.cache.disk.entries import VERSION
from localspec.cache.disk.folder import Folder, default_path
from localspec.cache.disk.store import Part, Store
from localspec.cache.disk.tier import DiskTier
from localspec.engine.events import Progress
from localspec.engine.loading.planning import ModelPlan
from localspec.engine.loading.sources import Report
from localspec.engine.requests import EngineOptions
from localspec.gguf.digest import content_digest
from localspec.gguf.reader import GgufFile
from localspec.program.cache_layout import TARGET, region_bytes

_COMPUTING_PACKAGES = ("gguf", "program", "models", "backends", "speculation")


def open_disk_tier(
    options: EngineOptions, plan: ModelPlan, device: Device, report: Report, warn: Callable[[str], None]
) -> DiskTier | None:
    """None if it is off, or has no folder that is the user's alone."""
    if not options.uses_cache_disk:
        return None
    folder, layout, target = Folder(default_path(), options.cache_disk), plan.programs.layout, plan.files.target
    try:
        folder.create()
        store = Store(folder, warn)
    except OSError as error:
        warn(f"The prefix cache cannot be kept in {folder.path}. {error.strerror}. Fix that, or use --cache-disk 0.")
        return None

    @cache
    def digest(file: GgufFile) -> str:
        return content_digest(file, lambda done, total: report(Progress("hash", file.path.name, done, total)))

    types = [options.cache_type_k.lower(), options.cache_type_v.lower()]
    shared = [VERSION, _source_digest(), digest(target.file), types, device.arithmetic()]

    def part(owner: str, identity: object, *, required: bool) -> Part:
        paged, states = (layout.owned(each, owner) for each in (layout.page_regions(0), layout.state_regions(0, 0)))
        sizes = [sum(map(region_bytes, regions)) for regions in (paged, states)]
        name = hashlib.sha256(json.dumps([shared, identity, sizes]).encode()).hexdigest()[:32]
        label = {"model": target.entry.name, "drafter": owner, "cache": "/".join(types), "device": device.description}
        return Part(owner, str(folder.path / name), label, sizes[0], sizes[1], required or bool(states))

    parts, sources = [part(TARGET, None, required=True)], {each.name: each for each in plan.files.drafts}
    for drafter in (each for each in plan.programs.drafters if each.name in sources):
        source = sources[drafter.name]
        identity = [source.kind.name, digest(source.file), device.arithmetic(drafting=drafter.standalone)]
        parts.append(part(drafter.name, identity, required=drafter.eager))
    return DiskTier(store, parts, layout)


@cache
def _source_digest() -> str:
    """The kernels are not all: Python records the ops, lowers them and repacks the weights."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for name in _COMPUTING_PACKAGES for path in (root / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
