"""Rounds and prefills of the 27B: the passes that the engine would queue, priced, and the host's time around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, cast

from localspec.backends.device import Stopwatch
from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.lowering import lower, row_caps
from localspec.backends.gpu.variants import Variants
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.cost_model.pricing import Priced, Range, price, seconds_of
from localspec.cost_model.rates import FAVOURABLE, UNFAVOURABLE, Rates
from localspec.cost_model.synthetic_models import synthetic_model
from localspec.engine.loading.planning import record_model
from localspec.engine.loading.sources import ModelFiles, open_files
from localspec.engine.requests import EngineOptions
from localspec.program.batch import Batch, Span
from localspec.program.parallel.tensor_parallel import split_tensors
from localspec.program.recorder import Program
from localspec.speculation.drafter import Part, Runner

MODEL, DRAFTS = "UD-Q4_K_XL", 7
SHORT, AGENT, LONG = 1 << 10, 64 << 10, 128 << 10  # contexts
NEW_TOKENS, TURN_ROUNDS, TOKENS_A_ROUND = 2048, 130, 3.5
_ROOM = LONG + NEW_TOKENS


@dataclass(frozen=True)
class Setup:
    model: str = MODEL
    drafter: Literal["none", "DFlash2", "mtp"] = "DFlash2"
    cache_type: str = "f16"
    cards: int = 1  # several are in a tensor split, with peer access
    slots: int = 1
    int8: bool = False
    resident_experts: float | None = None  # the share that is cached, of experts that live in the host's memory


@dataclass(frozen=True)
class Projection:
    """Of several cards, the launches are the slowest one's in each pass."""

    target: Priced
    drafter: Priced
    host: Range  # seconds in which the card runs none of those launches

    @property
    def seconds(self) -> Range:
        return seconds_of(self.target + self.drafter) + self.host


def host_seconds(passes: int, waits: int) -> Range:
    """A pass has a launch at each end, and the first reads its inputs from the host's memory in three steps.

    After a wait the card idles for a copy of the result, the host's waking, Python, and the start of a graph.
    """

    def seconds(rates: Rates) -> float:
        a_pass = 2 * rates.launch + 4 * rates.bus_wait
        return passes * a_pass + waits * (2 * rates.transfer + rates.wake + rates.python)

    return Range(seconds(FAVOURABLE), seconds(UNFAVOURABLE))


class Deployment:
    """Untuned cards that have loaded a synthetic model, whose sparse files go in `folder`."""

    def __init__(self, folder: Path, setup: Setup) -> None:
        self._variants = Variants(int8_prefill=setup.int8, resident_experts=setup.resident_experts)
        self._cards = setup.cards
        options = EngineOptions(
            str(synthetic_model(folder, setup.model)),
            draft=str(synthetic_model(folder, "DFlash2")) if setup.drafter == "DFlash2" else setup.drafter,
            parallel=setup.slots,
            cache_type_k=setup.cache_type,
            cache_type_v=setup.cache_type,
        )
        rows = self._variants.most_prefill_rows
        self.programs = record_model(options, _open(options.model, options.draft), _ROOM, rows)
        self._shards = cache(lambda: split_tensors(self.programs.all, setup.cards).programs)
        self._lower: Callable[[Program, int], list[Call]] = cache(lambda each, rows: lower(each, rows, self._variants))

    def round(self, context: int, drafts: int = DRAFTS, requests: int = 1) -> Projection:
        """Of requests that are all alike, after a round in which each kept half of its drafts."""
        drafters = self.programs.drafters if drafts else []
        kept, recorder = 1 + drafts // 2, _Recorder()
        sequences = [self._sequence(context, slot, behind=kept) for slot in range(requests)]
        for drafter in drafters:
            drafter.propose(cast(Runner, recorder), [(sequence, drafts) for sequence in sequences])
        spans = [sequence.cursor.advance(context + 1 + drafts, real=context) for sequence in sequences]
        return self._project([(self.programs.verify, spans)], recorder.passes)

    def prefill(self, context: int, tokens: int = NEW_TOKENS) -> Projection:
        sequence, recorder, passes = self._sequence(context, 0, behind=0), _Recorder(), []
        sequence.tokens += [0] * tokens
        while (start := sequence.cursor.num_computed) < context + tokens:
            end = min(start + self.programs.prefill.max_rows, context + tokens)
            passes.append((self.programs.prefill, [sequence.cursor.advance(end, real=end)]))
            for drafter in self.programs.drafters:
                drafter.follow_prefill(cast(Runner, recorder), sequence)
        return self._project(passes, recorder.passes)

    def launches(self, program: Program, rows: int) -> list[Call]:
        return self._lower(program, min(cap for cap in row_caps(program) if cap >= rows))

    def _price(self, program: Program, batch: Batch) -> Priced:
        ranks = [each[program] for each in self._shards()] if self._cards > 1 else [program]
        lists = (price(self.launches(own, batch.rows), own.limits, batch) for own in ranks)
        return max(lists, key=lambda priced: seconds_of(priced).middle)

    def _sequence(self, context: int, slot: int, behind: int) -> CachedSequence:
        cursors = {each.name: Cursor(context - behind, context - behind) for each in self.programs.drafters}
        return CachedSequence(
            [0] * (context + 1), cursor=Cursor(context, context - behind), draft_cursors=cursors, slot=slot
        )

    def _project(self, target: Sequence["_Pass"], drafter: Sequence["_Pass"]) -> Projection:
        """The host waits once for each of the target's passes."""
        own, drafting = (
            [launch for program, spans in passes for launch in self._price(program, Batch(*_apart(spans)))]
            for passes in (target, drafter)
        )
        return Projection(own, drafting, host_seconds(len(target) + len(drafter), len(target)))


_Pass = tuple[Program, Sequence[Span]]


@lru_cache(1)
def _open(model: str, draft: str) -> ModelFiles:
    """Reading the tokenizer takes seconds."""
    return open_files(EngineOptions(model, draft=draft))


class _Recorder:
    """Takes the place of the engine's runner, to learn a drafter's passes."""

    def __init__(self) -> None:
        self.passes: list[_Pass] = []

    def run(self, program: Program, *parts: Part) -> Stopwatch:
        self.passes.append((program, [span for _, span in parts]))
        return Stopwatch()


def _apart(spans: Sequence[Span]) -> list[Span]:
    """Each in a slot and in pages of its own."""
    pages = len(spans[0].block_table())
    return [replace(span, slot=slot, blocks=range(slot * pages, (slot + 1) * pages)) for slot, span in enumerate(spans)]
