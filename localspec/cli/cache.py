"""localspec cache"""

import time
from collections import defaultdict
from typing import Annotated, Any, Literal

from typer import Argument

from localspec.cli.options import Json
from localspec.cli.output import aligned, write_result
from localspec.errors import LocalspecError
from localspec.tui.wording import counted, describe_size

_LABEL = ("model", "drafter", "cache", "device")


def cache(
    action: Annotated[Literal["show", "clear"], Argument(metavar="ACTION", help="clear deletes every entry.")] = "show",
    json: Json = False,
) -> None:
    """Show or clear the prefix cache on disk, which holds your prompts and replies.

    Clearing is safe while a server runs. A conversation that then goes on is written again.
    """
    from localspec.cache.disk.folder import LIFETIME_DAYS, Folder, Stored, default_path

    folder = Folder(default_path())
    try:
        if action == "clear":
            size = sum(each.size_bytes for each in folder.clear())
            text = f"Deleted {describe_size(size)} from {folder.path}." if size else f"{folder.path} is empty."
            return write_result({"path": str(folder.path), "deleted_bytes": size}, text, json)
        folder.expire()
        stored = folder.scan()
    except OSError as error:
        raise LocalspecError(f"Cannot {action} {folder.path}: {error.strerror}.") from None
    namespaces: dict[str, list[Stored]] = defaultdict(list)
    for each in reversed(stored):
        namespaces[each.namespace].append(each)
    parts: list[dict[str, Any]] = []
    for namespace, own in namespaces.items():
        label, pages = folder.label(namespace), sum(each.path.endswith(".page") for each in own)
        parts.append(
            {key: label.get(key) or None for key in _LABEL}
            | {"pages": pages, "checkpoints": len(own) - pages, "size_bytes": sum(each.size_bytes for each in own)}
            | {"last_used": own[0].used_ns // 10**9}
        )
    size = sum(each.size_bytes for each in stored)
    limit = folder.limit(size)
    rows = [("MODEL", "DRAFTER", "CACHE", "DEVICE", "PAGES", "CHECKPOINTS", "SIZE", "LAST USED"), *map(_row, parts)]
    lines = [
        *([aligned(rows), ""] if parts else []),
        f"{folder.path} holds {describe_size(size) if size else 'nothing'}. "
        f"Without --cache-disk it may take {describe_size(limit)}.",
        f"An entry is deleted after {counted(LIFETIME_DAYS, 'day')} without use. To delete all: localspec cache clear",
    ]
    shown = {"path": str(folder.path), "size_bytes": size, "default_limit_bytes": limit, "parts": parts}
    write_result(shown, "\n".join(lines), json)


def _row(part: dict[str, Any]) -> tuple[object, ...]:
    last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(part["last_used"]))
    counts = (f"{part[key]:,}" for key in ("pages", "checkpoints"))
    return (*(part[key] for key in _LABEL), *counts, describe_size(part["size_bytes"]), last_used)
