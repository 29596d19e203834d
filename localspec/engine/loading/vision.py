"""Finds room for a vision tower in what a model's plan leaves, and loads it on a device of its own."""

import json
from contextlib import ExitStack
from dataclasses import replace

from localspec.backends.capacity import HOST, Capacities, Capacity
from localspec.backends.device import Device
from localspec.backends.placement import SplitOptions, plan
from localspec.engine.events import Progress
from localspec.engine.images.encoder import ImageEncoder
from localspec.engine.images.placeholders import Vision
from localspec.engine.images.preprocessing import Preprocessor
from localspec.engine.images.programs import TowerPrograms
from localspec.engine.loading.memory import MemoryUse, VisionMemory, gigabytes
from localspec.engine.loading.planning import ModelPlan
from localspec.engine.loading.sources import Report
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.digest import content_digest

FEWEST_IMAGE_TOKENS, MOST_IMAGE_TOKENS = 64, 4096  # the defaults: transformers' least, and llama.cpp's most
CARD_ROWS = 2048  # of a pass: enough for the narrowest GEMM to fill an R9700
_LONGEST_IMAGE = 16384  # tokens, as in transformers
_LONGEST_SIDE = 1 << 15  # patches, which ls_row numbers in 16 bits


def token_limits(options: EngineOptions) -> tuple[int, int]:
    """Of one image. A limit that is given moves the other's default out of its way."""
    fewest, most = options.image_min_tokens, options.image_max_tokens
    for flag, value in (("--image-min-tokens", fewest), ("--image-max-tokens", most)):
        if value is not None and not 1 <= value <= _LONGEST_IMAGE:
            raise LocalspecError(f"{flag} must be from 1 to {_LONGEST_IMAGE:,}, not {value}.")
    most = most or max(MOST_IMAGE_TOKENS, fewest or 0)
    if (fewest := fewest or min(FEWEST_IMAGE_TOKENS, most)) > most:
        raise LocalspecError(f"--image-min-tokens {fewest} is more than --image-max-tokens {most}. Lower it.")
    return fewest, most


def emptiest(capacities: Capacities, memory: MemoryUse) -> Capacity:
    return max(capacities.ranks, key=lambda each: memory.place(each.memory).spare_bytes)


def must_stream(capacity: Capacity, memory: MemoryUse, resident: VisionMemory) -> Capacity | None:
    """The context comes first: a card holds the tower only if it has that much to spare."""
    return capacity.streaming if resident.size_bytes > memory.place(capacity.memory).spare_bytes else None


def with_vision(options: EngineOptions, model: ModelPlan) -> ModelPlan:
    if not (source := model.files.vision):
        return model
    tower, memory, most = source.tower, model.memory, token_limits(options)[1]
    if most * tower.merge_size > _LONGEST_SIDE:
        raise LocalspecError(f"This vision tower takes an --image-max-tokens of {_LONGEST_SIDE // tower.merge_size:,}.")
    capacity = emptiest(model.placement.capacities, memory)
    on_host = capacity.memory == HOST
    cache_type = "f32" if options.cache_type_k.lower() == "f32" else "f16"
    rows = capacity.prefill_rows if on_host else CARD_ROWS
    programs = TowerPrograms(tower, min(most, memory.context), rows, cache_type)
    placement = plan(programs.all, Capacities([capacity]), SplitOptions())
    [usage] = placement.usages
    needs = VisionMemory(capacity.memory, usage.total_bytes)
    if streaming := must_stream(capacity, memory, needs):
        placement = replace(plan(programs.all, Capacities([streaming]), SplitOptions()), streamed=True)
        needs = VisionMemory(capacity.memory, placement.usages[0].total_bytes, sum(usage.weights.values()))
    seeing = memory.with_vision(needs, options.cache_ram)
    if memory.fits and (lacking := seeing.vision_shortfall):
        cause = f"The vision tower needs {gigabytes(lacking)} more of {needs.place}. Use a shorter context (-c)."
        if options.mmproj_choice != "auto":
            raise LocalspecError(cause)
        return replace(model, files=model.files.without_vision(cause))
    return replace(model, placement=replace(model.placement, vision=placement), memory=seeing, tower=programs)


def load_vision(
    options: EngineOptions, model: ModelPlan, device: Device, report: Report
) -> tuple[ImageEncoder, Vision]:
    """`device` has loaded the model. The caller closes the encoder's."""
    source, placement, programs = model.files.vision, model.placement.vision, model.tower
    assert source and placement and programs
    file, own = source.tower.file, device.for_vision(placement)
    with ExitStack() as on_failure:
        on_failure.callback(own.close)
        own.load(placement, lambda done, total: report(Progress("load", file.path.name, done, total)))
        file.require_unchanged()
        identity = ""
        if options.uses_cache_disk:  # which another tower may read
            digest = content_digest(file, lambda done, total: report(Progress("hash", file.path.name, done, total)))
            identity = json.dumps([digest, own.arithmetic()])
        on_failure.pop_all()
    preprocessor = Preprocessor(source.tower.token_size, *token_limits(options), identity)
    return ImageEncoder(own, programs), Vision(preprocessor, source.tokens)
