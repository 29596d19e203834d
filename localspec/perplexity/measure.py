"""Runs a text through a model, and first through its base if it has one, in llama-perplexity's chunks."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from localspec.backends.gpu.tuning_file import PREFILL_SWITCH, switched
from localspec.engine.defaults import with_entry
from localspec.engine.engine import Engine
from localspec.engine.loading.fitting import fit
from localspec.engine.loading.sources import Report, open_target
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.perplexity.scores import BaseRows, Floats, Mean, log_softmax
from localspec.text.tokenizer.tokenizer import Tokenizer
from localspec.text.tokenizer.vocabulary import Vocabulary

DEFAULT_CONTEXT = 512  # llama-perplexity's
_SHORTEST_CONTEXT = 8

Chunks = list[list[int]]
Step = Callable[[str, int, int], None]  # the activity, and the chunks that are done and in all


@dataclass(frozen=True)
class Side:
    model: str
    device: str
    cache_type_k: str
    cache_type_v: str
    perplexity: Mean


@dataclass(frozen=True)
class Comparison:
    base: Side
    perplexity_ratio: Mean  # the model's over the base's. The tokens are paired, so its error is far below theirs
    kl_divergence: Mean
    kl_divergence_99th_percentile: float
    kl_divergence_maximum: float
    same_top_token: Mean


@dataclass(frozen=True)
class Results(Side):
    """`perplexity --json` prints these fields under these names."""

    context: int
    chunks: int
    tokens: int  # that were scored
    against: Comparison | None


def measure(
    options: EngineOptions,
    text: str,
    against: str | None,
    context: int | None,
    most_chunks: int | None,
    report: Report,
    step: Step,
    warn: Callable[[str], None],
) -> Results:
    """The base runs with f16 for its KV cache and its prefill, so it may be the model's own file."""
    context = context or DEFAULT_CONTEXT
    if context < _SHORTEST_CONTEXT:
        raise LocalspecError(f"A chunk needs at least {_SHORTEST_CONTEXT} tokens. Raise -c.")
    options = replace(options, draft="none", context=context, cache_ram=0, cache_disk=0, logits_all=True)
    tokenizer = Tokenizer(open_target(options.model, report).file.metadata)
    chunks = _chunks(tokenizer, text, context)[:most_chunks]
    _require_loadable(options)  # before the base has run for minutes
    if against is None:
        run = _Run(options, chunks, report, step, warn)
        for _ in run:
            pass
        return Results(**vars(run.side), context=context, chunks=len(chunks), tokens=len(run.losses), against=None)

    if difference := tokenizer.vocabulary.first_difference(Vocabulary(open_target(against, report).file.metadata)):
        raise LocalspecError(f"The two models cannot be compared, as their vocabularies differ: {difference}.")
    exact = {"cache_type_k", "cache_type_v"}
    base_options = replace(options, model=against, cache_type_k="f16", cache_type_v="f16", given=options.given | exact)
    base, run = (_Run(each, chunks, report, step, warn) for each in (base_options, options))
    divergences, agreements, generator = [], [], np.random.default_rng(0)
    with tempfile.TemporaryFile() as kept:
        with _f16_prefill():
            for logprobs in base:
                pickle.dump(BaseRows.of(logprobs, generator), kept)
        kept.seek(0)
        for logprobs in run:
            rows: BaseRows = pickle.load(kept)
            divergences.append(rows.kl_divergence(logprobs))
            agreements.append(rows.top == logprobs.argmax(axis=1))
    divergence = np.concatenate(divergences)
    comparison = Comparison(
        base.side,
        Mean.of(np.subtract(run.losses, base.losses)).exp(),
        Mean.of(divergence),
        float(np.percentile(divergence, 99)),
        float(divergence.max()),
        Mean.of(np.concatenate(agreements).astype(float)),
    )
    return Results(**vars(run.side), context=context, chunks=len(chunks), tokens=len(run.losses), against=comparison)


@dataclass
class _Run:
    """Iterating loads the model, and gives the log-probabilities of each chunk's second half, a pass at a time."""

    options: EngineOptions
    chunks: Chunks
    report: Report
    step: Step
    warn: Callable[[str], None]

    def __iter__(self) -> Iterator[Floats]:
        self.losses: list[float] = []  # of each token, in nats
        options = with_entry(self.options)
        with Engine(options, self.report) as engine:
            info = engine.info
            for warning in info.warnings:
                self.warn(f"Warning: {warning}")
            for number, chunk in enumerate(self.chunks):
                self.step(f"Scoring with {info.name}", number, len(self.chunks))
                position = len(chunk) // 2
                for logits in engine.logits(chunk[:-1], position):
                    logprobs, following = log_softmax(logits, info.name), chunk[position + 1 :][: len(logits)]
                    self.losses += (-logprobs[range(len(logits)), following]).tolist()
                    position += len(logits)
                    yield logprobs
        perplexity = Mean.of(np.array(self.losses)).exp()
        self.side = Side(info.name, info.device, options.cache_type_k, options.cache_type_v, perplexity)


def _chunks(tokenizer: Tokenizer, text: str, context: int) -> Chunks:
    """As in llama-perplexity: the last line end and the last partial chunk go, and a BOS replaces each first token."""
    bos = tokenizer.added_bos
    ids = tokenizer.encode(text.removesuffix("\n"), add_special=True, parse_special=False)
    if len(ids) < context:
        raise LocalspecError(f"The text has {len(ids):,} tokens, and a chunk takes {context:,}. Add text, or lower -c.")
    return [bos + ids[start + len(bos) : start + context] for start in range(0, len(ids) - context + 1, context)]


def _require_loadable(options: EngineOptions) -> None:
    planned = fit(options)
    if not planned.fits:
        raise LocalspecError("\n".join([f"{planned.model} does not fit on {planned.where}.", *planned.cures]))
    if switched().get("int8_prefill") and not planned.device.startswith(("hip", "cuda")):
        raise LocalspecError(f"{PREFILL_SWITCH}=int8 is for a graphics card, and none is in use. Unset it.")


@contextmanager
def _f16_prefill() -> Iterator[None]:
    setting = os.environ.pop(PREFILL_SWITCH, None)
    try:
        yield
    finally:
        if setting is not None:
            os.environ[PREFILL_SWITCH] = setting
