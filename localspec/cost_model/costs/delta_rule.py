"""The work of the DeltaNet kernels."""

from dataclasses import replace

from localspec.backends.gpu.calls import Call
from localspec.cost_model.costs.model import Work, measures
from localspec.cost_model.machine_code import marked_cycles, marked_loop
from localspec.program.batch import Batch, Span


@measures("delta_rule")
def _delta_rule(call: Call, batch: Batch) -> Work:
    work = Work.of_all(_advance(call, span) for span in batch.spans)
    return replace(work, read_bytes=work.read_bytes + call.arguments["op"].recurrence.convolution.nbytes)


@measures("record_inputs")
def _record_inputs(call: Call, batch: Batch) -> Work:
    return Work.of_all(_record(call, span) for span in batch.spans)


def _advance(call: Call, span: Span) -> Work:
    op = call.arguments["op"]
    layer, waves = op.recurrence, call.threads // 32
    advance = marked_loop("delta_rule", "prepare").cycles + waves * marked_cycles("delta_rule", "update")
    output = marked_loop("delta_rule", "gate").cycles + waves * marked_cycles("delta_rule", "output")
    cycles = layer.value_heads * ((span.replayed + span.rows) * advance + span.rows * output)
    state = layer.state.size_bytes // layer.state.slots
    history = 4 * layer.records.width * (span.replayed + layer.taps - 1)
    recorded = _record(call, span).written_bytes if call.arguments["records"] else 0
    read, written = state + history + 4 * span.rows * op.width, state + 4 * span.rows * op.out.width + recorded
    return Work(read, written, layer.value_heads, cycles)


def _record(call: Call, span: Span) -> Work:
    layer = call.arguments["op"].recurrence
    size = 4 * layer.records.width * min(span.rows, span.pending + layer.taps - 1)
    return Work(size, size, layer.value_heads)
