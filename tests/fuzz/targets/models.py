"""Tiny models and drafters of odd shapes, some of them damaged, which really generate. The input is their choices."""

import math
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from fuzz.invented import Invention, family_keys, vocabulary_keys
from fuzz.mutation import Choices
from localspec.engine.engine import Engine
from localspec.engine.requests import EngineOptions, Request, Sampling
from localspec.models.families import FAMILIES, MTP_HEADS

_ODD_VALUES = (0, -1, 1, 3, 2**20, 2**31 - 1, 2**31, 2**63 - 1, 1e-30, 1 + 1e-15, 1e30, math.nan, True, [2**40])
# As f16 and f32: NaN, infinity, the largest number, and zero
_FILLS = (b"\xff", b"\0\x7c", b"\0\0\x80\x7f", b"\0\0\x80\xff", b"\xff\x7b", b"\xff\xff\x7f\x7f", b"\0")


def seeds():
    return [b"", *(random.Random(seed).randbytes(400) for seed in range(8))]


@contextmanager
def target(folder):
    yield partial(try_model, folder, None)


def try_model(folder, new_gpu, data):
    """Without `new_gpu`, on the CPU."""
    choices, requests, step = Choices(data), Choices(data[::-1]), 32 if new_gpu else 1
    architecture = choices.pick(*FAMILIES)
    width = choices.pick(*(width for width in (32, 1, 7, 33, 96, 256) if width % step == 0))
    vocabulary = choices.pick(40, 8, 33, 64, 257)

    def invention(family, tokens):
        keys = family_keys(choices, family, width, step) | vocabulary_keys(tokens)
        return Invention(choices, keys | {"general.alignment": choices.pick(32, 1, 2)})

    files = [model := invention(architecture, vocabulary)]
    decoder, drafts = model.as_model(), ["lookup"]
    if decoder and (kind := choices.pick(None, "dflash", "dflash", "model", "mtp")):
        family = {
            "dflash": "dflash",
            "mtp": architecture.replace("gemma4", "gemma4-assistant"),
            "model": choices.pick(*FAMILIES),
        }[kind]
        files.append(drafter := invention(family, choices.pick(vocabulary, vocabulary, 9, 300)))
        if family == "gemma4-assistant":  # which must fit the target's caches
            drafter.keys |= {
                key.replace("gemma4", family): value for key, value in model.keys.items() if ".attention." in key
            }
            drafter.keys[drafter.key("block_count")] = model.size("block_count")
        drafter.as_model() if kind == "model" else drafter.as_drafter(decoder)
        _damage(choices, drafter)
        drafts.insert(0, str(drafter.write(folder / "drafter.gguf")) if drafter.tensors else "lookup")
    elif decoder and architecture in MTP_HEADS:
        drafts.insert(0, "mtp")
    cache_types = ["f16", *["f32"] * (not new_gpu)]
    if all(file.keys[file.key("attention.key_length")] in (32, 96, 256) for file in files):
        cache_types += ["q8_0", "q5_1", "q4_0"]
    _damage(choices, model)
    options = EngineOptions(
        str(model.write(folder / "model.gguf")),
        device="cpu",
        draft=",".join(drafts),
        draft_len=requests.pick(3, 15, 1, None),
        context=requests.pick(64, 2, 3, 17, 256, 300),
        threads=1,
        cache_type_k=requests.pick(*cache_types),
        cache_type_v=requests.pick(*cache_types),
    )
    with Engine(options, device=new_gpu and new_gpu()) as engine:
        for _ in range(2):
            _generate(engine, _request(requests, options.context, vocabulary), vocabulary)


def _damage(choices, file):
    if choices.one_in(6):
        file.keys[choices.pick(*(key for key in file.keys if key != "general.alignment"))] = choices.pick(*_ODD_VALUES)
    if file.tensors and choices.one_in(4):
        tensor = choices.pick(*file.tensors.values())
        data = tensor.data.copy()
        part = data[: choices.pick(len(data), len(data) // 2, 4)]
        part[:] = np.resize(np.frombuffer(choices.pick(*_FILLS), np.uint8), len(part))
        file.tensors[tensor.name] = replace(tensor, data=data)
    if file.tensors and choices.one_in(32):
        tensor = choices.pick(*file.tensors.values())
        file.tensors[tensor.name] = replace(tensor, shape=choices.pick(tensor.shape[::-1], (1, *tensor.shape)))


def _request(choices, context, vocabulary):
    length = min(context - 1, choices.pick(5, 1, context - 1, context - 9 if context > 9 else 1, 129, 250))
    sampling = Sampling(
        temperature=choices.pick(0, 0.8, 1e-40, 100),
        top_k=choices.pick(40, 0, 1, 2**31 - 1),
        top_p=choices.pick(0.9, 0, 1),
        min_p=choices.pick(0, 0.05, 1),
        repeat_penalty=choices.pick(1, 0.01, 100),
        repeat_last_n=choices.pick(64, 0, -1),
        seed=choices.pick(1, None, 2**64 - 1),
        logit_bias=choices.pick({}, {vocabulary - 1: 1e6}, dict.fromkeys(range(1, vocabulary), -math.inf)),
    )
    prompt = [(vocabulary - 1, 0, 2, 5)[position % 4] for position in range(length)]
    schema = {"enum": ["ab"]} if choices.one_in(16) else None
    return Request(prompt, sampling, 20, ignore_eos=not schema, schema=schema, top_logprobs=choices.pick(None, 20))


def _generate(engine, request, vocabulary):
    *_, drafted = engine.generate(request)
    assert all(0 <= token < vocabulary for token in drafted.ids)
    if request.sampling.seed is not None:
        *_, plain = engine.generate(replace(request, drafters=[]))
        assert drafted.ids == plain.ids
