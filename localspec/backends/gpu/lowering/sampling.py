"""Drawing drafts, and verifying them."""

from collections.abc import Iterator
from typing import Any

from localspec.backends.gpu.calls import Call, Workspace
from localspec.backends.gpu.lowering.dispatch import Arithmetic, calls_for
from localspec.backends.gpu.lowering.rows import get_rows
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.batch import MAX_SEQUENCES

_MOST_TOKENS = 1 << 24  # a sort key has 24 bits for the token
# Rows that one launch verifies, each with memory for a whole vocabulary. An R9700 has as many pairs of compute units.
_VERIFIED_AT_ONCE = 32


def _chain_memory(vocabulary: int, groups: int) -> dict[str, Any]:
    if vocabulary > _MOST_TOKENS:
        raise LocalspecError(f"A GPU samples from at most {_MOST_TOKENS:,} tokens. Use --device cpu.")
    sizes = {"keys": 8, "logits": 4}
    memory = {name: Workspace(f"sampler {name}", size * groups * vocabulary) for name, size in sizes.items()}
    return memory | {"threads": 1024 if vocabulary > 8192 else 256}


@calls_for.register
def _trim(op: ops.Trim, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("trim", (1,), 32, {"op": op})


@calls_for.register
def _propose(op: ops.Propose, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    sequences = min(rows, op.sampler.control.slots, MAX_SEQUENCES)
    memory = _chain_memory(op.sampler.vocabulary, rows if op.selector else sequences)
    arguments: dict[str, Any] = {"op": op, "memory": memory}
    if selector := op.selector:
        count, tables = rows * selector.candidates, ("predecessors", "successors")
        listed = {name: Workspace(name, 4 * count * selector.successors.width) for name in tables}
        listed["tokens"] = Workspace("candidates", 4 * count)
        listed["scores"] = Workspace("scores", 4 * sequences * op.width)
        arguments["candidates"] = listed
        yield Call("list_candidates", (rows,), memory["threads"], arguments)
        for name in tables:
            table, tokens = getattr(selector, name), listed["tokens"]
            yield get_rows(table, count, tokens=tokens, per_row=selector.candidates, filler=-1, out=listed[name])
    yield Call("propose", (sequences,), memory["threads"], arguments)


@calls_for.register
def _verify(op: ops.Verify, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    memory = _chain_memory(op.sampler.vocabulary, min(rows, _VERIFIED_AT_ONCE))
    arguments = {"op": op, "memory": memory, "faults": Workspace("faults", 4 * rows)}
    for first in range(0, rows, _VERIFIED_AT_ONCE):
        grid = (min(rows - first, _VERIFIED_AT_ONCE),)
        yield Call("verify_rows", grid, memory["threads"], arguments | {"first_row": first})
    yield Call("accept_drafts", (op.result.slots,), 32, arguments)
