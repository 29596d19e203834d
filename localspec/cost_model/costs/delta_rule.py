"""The work of the DeltaNet kernels."""

from localspec.backends.gpu.calls import Call
from localspec.cost_model.costs.model import Work, measures
from localspec.cost_model.machine_code import marked_cycles, marked_loop
from localspec.program.batch import Span


@measures("delta_rule")
def _delta_rule(call: Call, span: Span) -> Work:
    op = call.arguments["op"]
    layer, waves = op.recurrence, call.threads // 32
    advance = marked_loop("delta_rule", "prepare").cycles + waves * marked_cycles("delta_rule", "update")
    output = marked_loop("delta_rule", "gate").cycles + waves * marked_cycles("delta_rule", "output")
    cycles = layer.value_heads * ((span.replayed + span.rows) * advance + span.rows * output)
    history = 4 * layer.records.width * (span.replayed + layer.taps - 1)
    read = layer.state.size_bytes + layer.convolution.nbytes + history + 4 * span.rows * op.width
    recorded = _record_inputs(call, span).written_bytes if call.arguments["records"] else 0
    return Work(read, layer.state.size_bytes + 4 * span.rows * op.out.width + recorded, layer.value_heads, cycles)


@measures("record_inputs")
def _record_inputs(call: Call, span: Span) -> Work:
    layer = call.arguments["op"].recurrence
    size = 4 * layer.records.width * min(span.rows, span.pending + layer.taps - 1)
    return Work(size, size, layer.value_heads)
