"""The sampler that a model gets where a request sets nothing, whichever way the model was named.

A GGUF can hold only one sampler, and Qwen's hold only part of theirs. So a file is recognised as a catalogue model.
"""

from collections.abc import Mapping
from typing import NamedTuple

from localspec.gguf.metadata import Metadata
from localspec.hub.catalogue import Entry, load_catalogue, packaged_catalogue
from localspec.hub.resolve import ResolvedModel
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.hub.side_files import model_words

# For other sizes and fine-tunes, the entry that stands for their architecture.
_FAMILY_ENTRIES = {"qwen35": "qwen3.8-27b", "qwen35moe": "qwen3.6-35b-a3b"}


class SamplingDefaults(NamedTuple):
    thinking: Mapping[str, float]  # also for a model that never thinks
    not_thinking: Mapping[str, float]


def sampling_defaults(model: ResolvedModel, metadata: Metadata) -> SamplingDefaults:
    """In rising priority: the family's settings, the file's, and the entry's. What none sets is llama.cpp's default."""
    family_name = _FAMILY_ENTRIES.get(metadata.string("general.architecture"))
    family = packaged_catalogue().entries[family_name] if family_name else Entry(model.path)
    has_own = model.sampling or model.sampling_without_thinking
    entry = model if has_own else _recognised(model, metadata) or model
    base = {**family.sampling, **_in_file(metadata)}
    return SamplingDefaults(
        {**base, **entry.sampling},
        {**base, **family.sampling_without_thinking, **entry.sampling, **entry.sampling_without_thinking},
    )


def _in_file(metadata: Metadata) -> dict[str, float]:
    keys = {name: f"general.sampling.{each.file_key}" for name, each in SAMPLER_SETTINGS.items() if each.file_key}
    values = {name: metadata.number(key) for name, key in keys.items() if key in metadata}
    if "top_k" in values:
        values["top_k"] = max(values["top_k"], 0)  # some checkpoints write "off" as -1
    return values


def _recognised(model: ResolvedModel, metadata: Metadata) -> Entry | None:
    """The packaged entry, with the user's changes to it, whose name ends the model's own name or its file's."""
    names = [name for name, entry in packaged_catalogue().entries.items() if entry.sampling]
    for label in (metadata.string("general.name", ""), model.path.name):
        words = model_words(label)
        for name in names:
            if words[-len(own := name.upper().split("-")) :] == own:
                return load_catalogue().entries[name]
    return None
