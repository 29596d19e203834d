"""What /v1/models, /props and /slots say. None wakes a model that was unloaded."""

from collections.abc import Iterable
from importlib import metadata

from localspec.engine.events import ModelInfo
from localspec.engine.requests import Request
from localspec.hub.installed import installed_models
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.server.models import Models
from localspec.server.protocols.content import Json
from localspec.server.tickets import Job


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
        "total_slots": current.parallel,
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


def slots(current: ModelInfo, replies: Iterable[Job]) -> list[Json]:
    """Numbers only: every client may ask, so nothing here is another's text."""
    held = {job.started.slot: job for job in replies if job.started}
    idle = {"n_ctx": current.context, "speculative": bool(current.drafters), "is_processing": False, "state": "idle"}
    return [
        {"id": slot} | idle | (_in_use(held[slot], current) if slot in held else {}) for slot in range(current.parallel)
    ]


def _in_use(job: Job, current: ModelInfo) -> Json:
    request, started = job.call.body, job.started
    assert started and isinstance(request, Request)
    given = {name: value for name in SAMPLER_SETTINGS if (value := getattr(request.sampling, name)) is not None}
    given.pop("seed", None)
    cap = request.max_tokens and min(request.max_tokens, current.context - started.prompt_n)
    return {
        "speculative": bool(current.drafters if request.drafters is None else request.drafters),
        "is_processing": True,
        "state": job.state,
        "id_task": job.call.id,
        "n_prompt_tokens": started.prompt_n,
        "n_prompt_tokens_cache": started.cache_n,
        "n_prompt_tokens_processed": job.evaluated,
        "params": given | dict.fromkeys(("n_predict", "max_tokens"), cap or -1),
        "next_token": [
            {"has_next_token": True, "n_remain": cap - job.generated if cap else -1, "n_decoded": job.generated}
        ],
    }
