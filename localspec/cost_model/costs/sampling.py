"""The work of sampling, with top-k and rejection, and with no penalty, bias or mask."""

from localspec.backends.gpu.calls import Call, ceil_div
from localspec.cost_model.costs.model import Work, measures
from localspec.cost_model.machine_code import marked_loop
from localspec.program.batch import Batch

_LOGITS_AN_ITERATION = 8  # for each thread


def _sweeps(call: Call, *names: str, logits: int = 0) -> int:
    """The cycles of these loops over one row of logits, or over that many of them."""
    iterations = ceil_div(logits or call.arguments["op"].sampler.vocabulary, _LOGITS_AN_ITERATION * call.threads)
    return iterations * call.threads // 32 * sum(marked_loop(call.kernel, name).cycles for name in names)


def _logit_bytes(call: Call) -> int:
    return int(4 * call.arguments["op"].sampler.vocabulary)


@measures("trim")
def _trim(_: Call, batch: Batch) -> Work:
    return Work(24 * len(batch.spans), 12 * len(batch.spans), 1)


@measures("list_candidates")
def _list_candidates(call: Call, batch: Batch) -> Work:
    drafts = batch.rows - len(batch.spans)
    return Work(drafts * _logit_bytes(call), 0, max(1, drafts), drafts * _sweeps(call, "best", "list"))


@measures("propose")
def _propose(call: Call, batch: Batch) -> Work:
    op = call.arguments["op"]
    sequences = len(batch.spans)
    drafts, listed = batch.rows - sequences if op.block else sequences, op.selector.candidates if op.selector else 0
    read = 4 * listed * (2 * op.selector.successors.width + 1) if op.selector else _logit_bytes(call)
    cycles = _sweeps(call, "peak", "total", "best", "list", logits=listed)
    return Work(drafts * read, drafts * _logit_bytes(call), sequences, drafts * cycles)


@measures("verify_rows")
def _verify_rows(call: Call, batch: Batch) -> Work:
    rows = min(call.grid[0], max(0, batch.rows - call.arguments["first_row"]))
    return Work(rows * _logit_bytes(call), 0, max(1, rows), rows * _sweeps(call, "peak", "total", "best", "list"))


@measures("accept_drafts")
def _accept_drafts(_: Call, batch: Batch) -> Work:
    return Work(12 * batch.rows, 8 * len(batch.spans), len(batch.spans))
