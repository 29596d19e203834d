"""What /v1/models, /props and /slots say. None wakes a model that was unloaded."""

from collections.abc import Iterable
from importlib import metadata

from localspec.engine.events import ModelInfo, ModelSummary
from localspec.engine.requests import Request
from localspec.hub.installed import installed_models
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.server.embeddings import Embeddings
from localspec.server.models import Models
from localspec.server.protocols.content import Json
from localspec.server.tickets import Job

_EPOCH = "1970-01-01T00:00:00Z"  # as Anthropic writes a date that is not known


def model_list(models: Models, current: ModelInfo, embeddings: Embeddings) -> list[Json]:
    """The current model first, with OpenAI's, Anthropic's and llama-server's fields.

    A context and the kinds of input are known only for a model that has been loaded.
    """
    known: dict[str, ModelSummary] = {info.name: info for info in [current, *models.known.values()]}
    statuses = {current.name: "loaded" if models.pid else "sleeping"}
    if embedder := embeddings.current:
        known[embedder.name], statuses[embedder.name] = embedder, "loaded" if embeddings.pid else "sleeping"
    entries = []
    for name in dict.fromkeys([*known, *(each for each in installed_models() if each not in models.renamed)]):
        entry: Json = {"id": name, "object": "model", "created": 0, "owned_by": "localspec"}
        entry |= {"type": "model", "display_name": name, "created_at": _EPOCH, "lifecycle": "active"}
        entry |= dict.fromkeys(("max_input_tokens", "max_tokens"))
        if info := known.get(name):
            lengths = ("context_length", "context_window", "max_model_len", "max_input_tokens", "max_tokens")
            entry |= dict.fromkeys(lengths, info.context)
            entry["meta"] = {"n_ctx": info.context} | ({"size": info.file_bytes} if isinstance(info, ModelInfo) else {})
            entry["architecture"] = {"input_modalities": ["text", *["image"] * info.vision]}
        entries.append(entry | {"status": {"value": statuses.get(name, "unloaded")}})
    return entries


def properties(models: Models, current: ModelInfo, embeddings: Embeddings) -> Json:
    return _held(current, models.pid) | {
        "default_generation_settings": {"n_ctx": current.context, "params": current.sampling},
        "sampling_without_thinking": current.sampling_without_thinking,
        "total_slots": current.parallel,
        "chat_template": current.chat_template,
        "chat_template_caps": current.template_caps,
        "modalities": {"vision": current.vision, "audio": False},
        "build_info": f"localspec {metadata.version('localspec')}",
        "threads": current.threads,
        "drafters": current.drafters,
        "draft_len": current.draft_len,
        "warnings": current.warnings,
        "embedding_model": embeddings.current and _held(embeddings.current, embeddings.pid),
    }


def _held(model: ModelSummary, pid: int | None) -> Json:
    return {
        "default_generation_settings": {"n_ctx": model.context},
        "model_alias": model.name,
        "model_path": str(model.path),
        "is_sleeping": pid is None,
        "device": model.device,
        "memory_bytes": model.memory_bytes,
        "worker_pid": pid,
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
