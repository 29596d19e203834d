"""A GGUF's header, through to the tokenizer, the chat template and the plan of the model."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from fuzz.invented import Invention, family_keys, vocabulary_keys
from fuzz.mutation import Choices
from localspec.backends.cpu.device import CpuDevice
from localspec.engine.loading.planning import plan_model
from localspec.engine.loading.sources import open_files
from localspec.engine.prompts import Prompter
from localspec.engine.requests import Chat, EngineOptions, Request, Tokenize
from localspec.gguf.reader import open_gguf
from localspec.hub.resolve import resolve_model
from localspec.hub.sampling_defaults import sampling_defaults
from localspec.text.templates.sandbox import SandboxedTemplate

_DATA_BYTES = 1 << 20  # of zeros, after every header


def seed_models():
    for architecture in ("llama", "qwen3moe", "qwen35"):
        keys = family_keys(Choices(b""), architecture, 32) | vocabulary_keys(12, byte_level=architecture != "llama")
        model = Invention(Choices(b""), keys | {"general.sampling.temp": 0.5, "general.alignment": 32})
        model.as_model()
        yield model


def seeds():
    return [model.parts()[0] for model in seed_models()]


@contextmanager
def target(folder):
    path, device = folder / "model.gguf", CpuDevice.for_instruction_set(None, 1)

    def run(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        os.truncate(path, len(data) + _DATA_BYTES)
        metadata = open_gguf(path).metadata
        options = EngineOptions(str(path))
        plan = plan_model(options, open_files(options), device.capacities(), device.split_options)
        sampling_defaults(resolve_model(str(path)), metadata)
        prompter = Prompter(
            metadata, plan.files.tokenizer, plan.memory.context, plan.programs.buffers.sampler.vocabulary
        )
        prompter.answer(Tokenize("ab a\né<|im_end|>"))
        prompter.prepare(Request(Chat([{"role": "user", "content": "ab <|im_"}]), schema={"type": "integer"}))

    # One real sandbox renders every input's template, as starting one takes longer than all the rest.
    with patch.object(SandboxedTemplate, "_exchange", SandboxedTemplate("", "")._exchange):
        yield run
    device.close()
