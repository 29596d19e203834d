"""What /v1/models and /props say. Neither wakes a model that was unloaded."""

from importlib import metadata

from localspec.engine.events import ModelInfo
from localspec.hub.installed import installed_models
from localspec.server.models import Models
from localspec.server.protocols.content import Json


def model_list(models: Models, current: ModelInfo) -> list[Json]:
    """The current model first. A context is known only for a model that has been loaded."""
    known = {info.name: info for info in [current, *models.known.values()]}
    entries = []
    for name in dict.fromkeys([*known, *installed_models()]):
        status = "unloaded" if name != current.name else "loaded" if models.pid else "sleeping"
        entry: Json = {"id": name, "object": "model", "created": 0, "owned_by": "localspec"}
        if info := known.get(name):
            entry |= dict.fromkeys(("context_length", "context_window", "max_model_len"), info.context)
            entry["meta"] = {"n_ctx": info.context, "size": info.file_bytes}
        entries.append(entry | {"status": {"value": status}})
    return entries


def properties(models: Models, current: ModelInfo) -> Json:
    return {
        "default_generation_settings": {"n_ctx": current.context},
        "total_slots": 1,
        "model_alias": current.name,
        "model_path": str(current.path),
        "chat_template": current.chat_template,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"localspec {metadata.version('localspec')}",
        "is_sleeping": models.pid is None,
        "device": current.device,
        "threads": current.threads,
        "memory_bytes": current.memory_bytes,
        "drafters": current.drafters,
        "warnings": current.warnings,
        "worker_pid": models.pid,
    }
