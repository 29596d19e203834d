"""Rewrites a list of launches for experts that live in the host's memory (kernels/gpu/expert_cache.h).

A layer's misses cross the bus in two parts: gate and up before their GEMV, and down beside it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from localspec.backends.capacity import slots_for
from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant, interface
from localspec.backends.gpu.expert_layers import Area, ExpertLayer, LayerMemory
from localspec.backends.gpu.packing import expert_bytes
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.program import ops
from localspec.program.recorder import PassKind, Program

MOST_PREFETCHED = 1  # of a layer's experts in a pass. A layer's GEMVs take about as long as one needs to cross the bus
_FETCHING_WAVES = 256  # whose pieces are several times what the bus holds in flight
_LEAST_CARRIER = 1 / 16  # of the weights that are read beside a prefetch. A smaller GEMV would only wait for the bus


class _Cache:
    """The operands of one layer."""

    def __init__(self, op: ops.Experts, share: float) -> None:
        self.layer = layer = ExpertLayer.of(op)
        slot_count = slots_for(layer.experts, share)
        self._records = LayerMemory(layer, Area.RECORDS, layer.experts * layer.record_bytes)
        self._slots = LayerMemory(layer, Area.SLOTS, slot_count * layer.record_bytes)
        self.fields = {
            "state": self.memory(Area.STATE, "expert_cache_state"),
            "slots": self._slots,
            "slot_count": slot_count,
            "experts": layer.experts,
            "used": op.used,
            "record_bytes": layer.record_bytes,
        }

    def memory(self, area: Area, struct: str, count: int = 1) -> LayerMemory:
        return LayerMemory(self.layer, area, count * interface().sizeof(struct))

    def history(self, embed: ops.Embed) -> dict[str, Any]:
        entries = self.memory(Area.HISTORY, "token_experts", constant("HISTORY_TOKENS"))
        return {"entries": entries, "tokens": embed.tokens, "context": embed.context}

    def fetch(self, copies: Workspace, start: int, end: int, waves: int) -> dict[str, Any]:
        """Between two bytes of a record, both rounded down to pieces, by workgroups of that many waves."""
        first, last = (each // constant("FETCH_PIECE_BYTES") for each in (start, end))
        return {
            "copies": copies,
            "records": self._records,
            "slots": self._slots,
            "record_bytes": self.layer.record_bytes,
            "first_piece": first,
            "pieces": last - first,
            "groups": ceil_div(min(last - first, _FETCHING_WAVES), waves),
        }

    def carried(self, gemv: Call, copies: Workspace, start: int, end: int) -> Call:
        """The same GEMV, with workgroups that fetch."""
        (panels, tiles), fetch = gemv.grid, self.fetch(copies, start, end, gemv.arguments["waves"])
        rows = ceil_div(fetch["groups"], panels)
        arguments = gemv.arguments | {"fetch": fetch, "fetching_rows": rows, "panels": panels}
        return replace(gemv, kernel="gemv_fetching", grid=(panels, rows + tiles), arguments=arguments)

    def from_slots(self, gemv: Call, staging: Workspace) -> Call:
        """Each tile's offset then leads to its expert's record."""
        outputs, segments = gemv.arguments["outputs"], []
        for matrix in outputs["segments"]:
            packed = replace(self._slots, offset=self.layer.starts[self.layer.matrices.index(matrix.source)])
            segments.append({name: getattr(matrix, name) for name in ("type", "outputs", "bias", "scales")})
            segments[-1]["packed"] = packed
        return replace(
            gemv, arguments=gemv.arguments | {"outputs": outputs | {"segments": segments}}, reaches=(staging,)
        )


def caching_experts(calls: list[Call], program: Program, variants: Variants) -> list[Call]:
    """The GEMVs keep their waves and their rows, and so their bits."""
    if (share := variants.resident_experts) is None:
        return calls
    decoding = program.kind is PassKind.DECODE
    verifies = any(isinstance(op, ops.Trim) and not op.drafting for op in program.ops)  # on any rank
    # Under a layer split only one card has the tokens.
    embed = next((op for op in program.ops if isinstance(op, ops.Embed) and variants.prefetch_experts), None)
    routes = [index for index, call in enumerate(calls) if call.kernel == "route"]
    launches = [[call] for call in calls]  # what takes the place of each
    carriers_from, earlier_down_bytes = 0, 0
    for op, at in zip((op for op in program.ops if isinstance(op, ops.Experts)), routes, strict=True):
        cache, routing = _Cache(op, share), calls[at].arguments
        tiles, (_, _, down_start, end) = routing["tiles"], cache.layer.starts
        gated, down = [
            i for i, call in enumerate(calls[at + 1 : at + 5], at + 1) if call.arguments.get("tiles") is tiles
        ]
        most_missed = min(op.experts, routing["chosen"].size_bytes // 4)
        staging, copies = Workspace("staged experts", most_missed * end), _copies("missed experts")
        placing = {name: routing[name] for name in ("chosen", "tiles", "tile_count")}
        placing |= {"cache": cache.fields, "decoding": decoding, "staging": staging, "copies": copies}
        placing["counts"] = cache.memory(Area.COUNTS, "expert_counts") if verifies else None
        placing["history"] = embed and cache.history(embed)
        fetch = cache.fetch(copies, 0, down_start, waves := constant("FETCH_WAVES"))
        launches[at] += [
            Call("place_experts", (1,), constant("MAX_EXPERTS"), placing),
            Call("fetch_experts", (fetch["groups"],), 32 * waves, {"fetch": fetch}, reaches=(staging,)),
        ]
        launches[gated] = [cache.carried(cache.from_slots(calls[gated], staging), copies, down_start, end)]
        launches[down] = [cache.from_slots(calls[down], staging)]
        if embed and decoding:
            _prefetch(cache, embed, launches[carriers_from:at], earlier_down_bytes)
        carriers_from, earlier_down_bytes = down, op.used * (end - down_start)
    return [call for each in launches for call in each]


def _prefetch(cache: _Cache, embed: ops.Embed, earlier: Sequence[list[Call]], down_bytes: int) -> None:
    """Shares a record's bytes among the GEMVs of `earlier`, by the weights that they read."""

    def weight_bytes(call: Call) -> int:
        if call.kernel not in CHOICES["gemv_kernel"]:
            return 0
        segments = call.arguments["outputs"]["segments"]
        return down_bytes if call.reaches else sum(expert_bytes(matrix.source) for matrix in segments)

    weighed = [(launches, weight_bytes(launches[0])) for launches in earlier]
    least = _LEAST_CARRIER * sum(size for _, size in weighed)
    if not (carriers := [(launches, size) for launches, size in weighed if size > least]):
        return
    ends, copies = list(accumulate((size for _, size in carriers), initial=0)), _copies("guessed experts")
    cuts = (cache.layer.record_bytes * each // ends[-1] for each in ends)
    for (launches, _), (start, end) in zip(carriers, pairwise(cuts), strict=True):
        launches[0] = cache.carried(launches[0], copies, start, end)
    guessing = {"cache": cache.fields, "history": cache.history(embed), "most": MOST_PREFETCHED, "copies": copies}
    carriers[0][0].insert(0, Call("guess_experts", (1,), constant("MAX_EXPERTS"), guessing))


def _copies(name: str) -> Workspace:
    return Workspace(name, interface().sizeof("expert_copies"))
