"""A launch's argument bytes, with addresses that are the same for every launch of its shape."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from localspec.backends.binding import Binder
from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call, Workspace, interface
from localspec.backends.gpu.expert_layers import LayerMemory
from localspec.backends.gpu.lowering.collectives import Exchange
from localspec.cost_model.machine_code import kernel_metadata
from localspec.cost_model.tracing.memory import Memory
from localspec.cost_model.tracing.wave import address_of
from localspec.gguf.reader import GgufTensor
from localspec.program.operands import Buffer, Tensor, WeightRows
from localspec.program.step_buffers import CONTROL


class Home(Enum):
    ARGUMENTS = auto()
    BATCH = auto()
    CONTROL = auto()  # the sampler's settings
    COLD = auto()  # weights, KV cache and state, which a whole pass has evicted since their last use
    SCRATCH = auto()  # what one launch leaves for the next
    PEER = auto()  # another card's mailbox


@dataclass(frozen=True)
class Operand:
    home: Home
    size_bytes: int = 0  # 0 if it is not known


@dataclass(frozen=True)
class BoundLaunch:
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[int, ...]  # words
    operands: tuple[Operand, ...]  # by the number in their addresses

    def memory(self, contents: dict[Home, tuple[int, ...]]) -> Memory:
        known = contents | {Home.ARGUMENTS: self.arguments}
        return Memory({number: known[each.home] for number, each in enumerate(self.operands) if each.home in known})


def bind(call: Call) -> BoundLaunch:
    ffi, numbers, operands = interface(), dict[int, int](), [Operand(Home.ARGUMENTS)]

    def address(operand: object) -> int:
        key = hash(operand) if isinstance(operand, WeightRows) else id(operand)
        if key not in numbers:
            numbers[key] = len(operands)
            operands.append(_describe(operand))
        return address_of(numbers[key])

    fields = _given_at_load(call) | call.arguments
    struct = ffi.new(
        f"{call.struct}*", Binder(ffi, address, packing.expert_bytes).bind(fields, ffi.typeof(call.struct))
    )
    x, y, z = (*call.grid, 1, 1)[:3]
    metadata = kernel_metadata(call.kernel)
    arguments = bytearray(ffi.buffer(struct)).ljust(-(-metadata[".kernarg_segment_size"] // 4) * 4, b"\0")
    for each in metadata[".args"]:
        if count := {"hidden_block_count_x": x, "hidden_block_count_y": y, "hidden_block_count_z": z}.get(
            each[".value_kind"]
        ):
            arguments[each[".offset"] : each[".offset"] + 4] = count.to_bytes(4, "little")
    return BoundLaunch(call.kernel, (x, y, z), call.threads, tuple(memoryview(arguments).cast("I")), tuple(operands))


def _given_at_load(call: Call) -> dict[str, object]:
    """The fields that the device and the link between the cards fill in."""
    fields: dict[str, object] = {"batch": Operand(Home.BATCH)}
    if isinstance(op := call.arguments.get("op"), Exchange):
        fields["outboxes"] = [Operand(Home.PEER) if rank in op.destinations else None for rank in range(op.world)]
        fields |= {"inboxes": [Operand(Home.COLD) for _ in range(op.world)], "fault": Operand(Home.COLD)}
    return fields


def _describe(operand: object) -> Operand:
    match operand:
        case Operand():
            return operand
        case Tensor():
            return Operand(Home.SCRATCH)
        case Workspace():
            return Operand(Home.SCRATCH, operand.size_bytes)
        case Buffer():
            return Operand(Home.CONTROL if operand.dtype == CONTROL else Home.COLD, operand.size_bytes)
        case WeightRows():
            return Operand(Home.COLD, packing.packed_bytes(operand))
        case LayerMemory():
            return Operand(Home.COLD, operand.size_bytes)
        case GgufTensor():
            return Operand(Home.COLD, operand.data.size)
        case np.ndarray():
            return Operand(Home.COLD, operand.nbytes)
    raise TypeError(f"{operand} is no operand")
