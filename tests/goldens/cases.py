"""What is recorded, how it is run on each back end, and the files that hold it."""

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from support.cards import GuardedGpu
from support.devices import library_for
from support.emulator import using_emulator
from support.replies import generate, open_engine

from goldens.models import FAMILIES, integers, write_model
from localspec.backends.cpu.device import CpuDevice
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.placement import SplitOptions
from localspec.engine.requests import Sampling

CPUS = ("portable", "avx2", "avx2_vnni", "avx512", "avx512_vnni")
GPUS = ("gpu", "gpu-tensor", "gpu-layer")
BACKENDS = (*CPUS, *GPUS, "torch")

# With so few likely tokens even a random drafter is sometimes right. The penalty keeps greedy replies out of a loop.
_FEW_TOKENS = dict.fromkeys(range(3, 7), 8.0)
GREEDY = Sampling(temperature=0, frequency_penalty=0.3, logit_bias=_FEW_TOKENS)
SEEDED = Sampling(temperature=1.5, top_k=20, top_p=0.95, min_p=0.02, seed=5, logit_bias=_FEW_TOKENS)


@dataclass(frozen=True)
class Case:
    family: str
    drafter: str = "none"  # or lookup, mtp, model, dflash, dflash2, assistant
    prompt: int = 20  # tokens. A page holds 256, and a prompt of one token needs no prefill pass
    conversation: bool = False  # goes on with a follow-up, another conversation, and the first again
    cache: tuple[str, str] = ("f16", "f16")

    @property
    def name(self):
        cache = self.cache if self.cache != ("f16", "f16") else ()
        return "-".join([self.family, self.drafter, str(self.prompt), *cache, *["chat"] * self.conversation])


_QUANTIZED = ("q8_0", "q4_0")
_ONE_TOKEN = [Case(family, prompt=1) for family in FAMILIES]
_CASES = [
    *_ONE_TOKEN,
    Case("llama", "model", 270, conversation=True),
    Case("qwen2", "lookup"),
    Case("qwen3", "dflash", conversation=True),
    Case("qwen3moe", "model", cache=_QUANTIZED),
    Case("qwen35", "mtp", 270, conversation=True),
    Case("qwen35", "model", conversation=True),
    Case("qwen35", "dflash2", 40, conversation=True),
    Case("qwen35moe", "mtp"),
    Case("qwen4exp", "mtp", conversation=True),
    Case("gemma4", "assistant", conversation=True),
    Case("gpt-oss", "model", cache=_QUANTIZED),
]
_TWO_CARDS = [Case("qwen35", prompt=1), Case("llama", "model"), Case("qwen35moe", "mtp", conversation=True)]
_TWO_CARDS += [Case("qwen4exp", "mtp"), Case("gemma4", "assistant"), Case("gpt-oss")]
CASES = dict.fromkeys(BACKENDS, _CASES) | dict.fromkeys(GPUS[1:], _TWO_CARDS)
# torch's last bits depend on the machine, and a cache that rounds would magnify them past the tolerance.
CASES["torch"] = [replace(case, cache=("f32", "f32")) for case in _CASES]


def run(backend, case, folder):
    """The hashes of the case's models, and each of its replies by name."""
    draft = {"model": f"{case.family}-draft", "dflash": "dflash", "dflash2": "dflash2", "assistant": "gemma4-assistant"}
    draft = draft.get(case.drafter)
    files = [write_model(folder, name) for name in filter(None, (case.family, draft))]
    options = {"context": 512, "cache_ram": 64, "cache_type_k": case.cache[0], "cache_type_v": case.cache[1]}
    if case.drafter != "none":
        options["draft_len"] = 3
    with (
        _placed(backend) as place,
        open_engine(files[0][0], files[1][0] if draft else case.drafter, **options, **place) as engine,
    ):
        return {"models": [digest for _, digest in files]} | _replies(engine, case)


@contextlib.contextmanager
def _placed(backend):
    if backend in CPUS:
        yield {"on": CpuDevice(library_for(backend), 1)}
    elif backend == "torch":
        yield {"device": "torch"}
    else:
        with using_emulator() as emulator:
            emulator.set_cards("gfx1201:32624", "gfx1201:32624")
            # A card that is opened by name runs its self-test first, which takes longer than the replies.
            if split := backend.partition("-")[2]:
                cards = [GuardedGpu(0), GuardedGpu(1)]
                yield {"on": Cluster(cards, SplitOptions(split), transport="fast")}
            else:
                yield {"on": GuardedGpu()}


def _replies(engine, case):
    replies = {}

    def ask(name, prompt, sampling, length):
        rounds, finished = generate(engine, prompt, sampling, length)
        replies[name] = {
            "cache_n": finished.timings.cache_n,
            "ids": " ".join(map(str, finished.ids)),
            "rounds": " ".join(f"{each.accepted}/{each.drafted}" for each in rounds),
            "logprobs": np.array(finished.logprobs, ">f4").tobytes().hex(" ", 4),
        }
        return [*prompt, *finished.ids]

    # Lookup needs repeats of the tokens that replies are made of.
    prompt = _prompt("first", case.prompt, 4 if case.drafter == "lookup" else 60)
    ask("greedy", prompt, GREEDY, 12)
    if case.prompt == 1:
        engine.reset_cache()
    history = ask("seeded", prompt, SEEDED, 16)
    if case.conversation:
        history = ask("follow-up", history + _prompt("follow-up", 5), SEEDED, 8)
        ask("other", _prompt("other", 9), SEEDED, 4)
        ask("back", history + _prompt("back", 3), SEEDED, 8)
    return replies


def _prompt(label, length, kinds=60):
    return (3 + integers(label, length, kinds)).tolist()


def logprobs_of(reply):
    return np.frombuffer(bytes.fromhex(reply["logprobs"]), ">f4")


def _path(backend):
    return Path(__file__).parent / f"recorded/{backend}.jsonl"


def read(backend, case):
    lines = map(json.loads, _path(backend).read_text().splitlines())
    return {part: value for name, part, value in lines if name == case.name}


def record(backend, folder):
    """A line to a reply, so that a diff names those that moved."""
    lines = [[case.name, *item] for case in CASES[backend] for item in run(backend, case, folder).items()]
    _path(backend).write_text("".join(json.dumps(line) + "\n" for line in lines))
