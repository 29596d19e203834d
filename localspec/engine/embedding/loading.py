"""Records an embedding model's one program, and loads it on a device."""

from dataclasses import dataclass, replace
from typing import Self

from localspec.backends.capacity import HOST, Capacities, Capacity
from localspec.backends.device import Device
from localspec.backends.placement import Placement, SplitOptions, plan
from localspec.engine.events import ModelInfo, Progress
from localspec.engine.loading.memory import gigabytes
from localspec.engine.loading.sources import Report, Source
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufFile
from localspec.models.decoder import Tap
from localspec.models.families import model_weights, read_model
from localspec.models.rotary import longest_context
from localspec.program.batch import MAX_SEQUENCES
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS, Buffer, Ring
from localspec.program.planner import weight_bytes_read
from localspec.program.recorder import PassKind, Program, record
from localspec.program.step_buffers import StepBuffers

DEFAULT_CONTEXT = 8192  # OpenAI's limit, to which clients cut their documents. A longer KV cache outweighs the model


@dataclass(frozen=True)
class EmbeddingProgram:
    """A prefill pass of several sequences, with no output head."""

    prefill: Program
    layout: CacheLayout
    tokens: Buffer
    hidden: Ring  # after the final RMSNorm. One sequence may have all the rows of a pass

    @classmethod
    def of(cls, options: EngineOptions, file: GgufFile, context: int, rows: int) -> Self:
        cached = max(context, MAX_SEQUENCES * PAGE_TOKENS)  # even the shortest input takes a page
        layout = CacheLayout(cached, options.cache_type_k, options.cache_type_v, MAX_SEQUENCES, rows)
        model = read_model(file, layout, embedding=True)
        buffers = StepBuffers(model.vocabulary, context, MAX_SEQUENCES)
        hidden = Ring.of("hidden states", layout.prefill_rows, model.width, MAX_SEQUENCES)
        prefill = record(buffers, layout.prefill_rows, lambda p: model.hidden(p, [Tap(hidden)]), PassKind.PREFILL)
        return cls(prefill, layout, buffers.tokens, hidden)


def context_of(source: Source) -> int:
    """The longest input. It is never shortened to fit, so what was embedded once can be embedded again."""
    return min(source.entry.context or DEFAULT_CONTEXT, longest_context(model_weights(source.file, embedding=True)))


def plan_embedding_model(
    options: EngineOptions, file: GgufFile, context: int, capacities: Capacities
) -> tuple[EmbeddingProgram, Placement]:
    """On the first rank alone."""
    first = capacities.ranks[0]
    program = EmbeddingProgram.of(options, file, context, min(context, first.prefill_rows))
    return program, plan([program.prefill], replace(capacities, ranks=[first]), SplitOptions())


def load_embedding_model(
    options: EngineOptions, source: Source, context: int, device: Device, report: Report
) -> tuple[EmbeddingProgram, ModelInfo]:
    name = source.entry.name
    program, placement = plan_embedding_model(options, source.file, context, device.capacities())
    [(capacity, usage)] = placement.memories()
    if usage.total_bytes > capacity.free_bytes:
        raise _no_room(name, usage.total_bytes, capacity)
    device.load(placement, lambda done, total: report(Progress("load", name, done, total)))
    source.file.require_unchanged()
    return program, ModelInfo(
        name=name,
        path=source.file.path,
        device=device.description,
        threads=device.threads,
        context=context,
        drafters=(),
        file_bytes=source.file.size_bytes,
        pass_bytes=weight_bytes_read(program.prefill),
        cache_bytes_per_token=program.layout.page_bytes // PAGE_TOKENS,
        memory_bytes=usage.total_bytes,
        parallel=MAX_SEQUENCES,
    )


def _no_room(name: str, needed: int, capacity: Capacity) -> LocalspecError:
    cure = "a smaller file" if capacity.memory == HOST else "--embedding-device cpu"
    return LocalspecError(
        f"Not enough memory on {capacity.memory}: the embedding model {name} takes {gigabytes(needed)}, and "
        f"{gigabytes(capacity.free_bytes)} is free.\n"
        f"Use {cure}, or have it loaded before the chat model, with --embedding-model."
    )
