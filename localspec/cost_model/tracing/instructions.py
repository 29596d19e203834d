"""One line of assembly: the registers that it reads and writes, and how to evaluate it for a wave.

A register holds a word, a tuple of a word for each lane, or None if it is unknown. A pointer with an unknown offset
keeps its upper word, which names the buffer that it points into.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import repeat
from typing import Any, NamedTuple, TypeGuard

from localspec.cost_model.tracing.operations import WORD, Operation, decode, encode, operation_of

Value = int | tuple[int, ...] | None
Evaluate = Callable[..., tuple[Value, ...]]

LANES = 32
VCC, TTMP, EXEC, SCC, NULL, VGPRS, REGISTERS = 106, 108, 126, 127, 128, 256, 512
FIRST_BUFFER = 0x7A500000  # the upper word of a pointer into a launch's first buffer

_NAMED = {"vcc_lo": VCC, "vcc_hi": VCC + 1, "m0": 125, "exec_lo": EXEC, "scc": SCC, "null": NULL}
_REGISTER = re.compile(r"(s|v|ttmp)\[?(\d+)(?::(\d+)\])?(?:\.[lh])?")
_SETS_SCC_IF_NOT_ZERO = re.compile(r"s_(n?and|x?n?or|not|lsh[lr]_b|ashr|bfe|abs|bcnt)")
_SPOILS_SCC = re.compile(r"s_(addk?_co|sub_co|m(in|ax)_[iu]|lshl\d)")
_READS_ITS_RESULT = re.compile(r"[sv]_(addk|mulk|fmac|cmov|bitset|writelane)")
_ADDS = re.compile(r"[sv]_(add|sub_|mad_|lshl\d?_add)")
_SHIFTS = ("s_lshr_b32", "s_ashr_i32")
_MEMORY = re.compile(r"(s_load|global_(?:load|store|atomic))\w*?_[buif](\d+)")


@dataclass(frozen=True)
class Constant:
    word: Value


class Step(NamedTuple):
    """`evaluate` takes the values of `reads`, and gives those of `writes`."""

    opcode: str
    writes: tuple[int, ...]
    reads: tuple[int | Constant, ...]
    evaluate: Evaluate | None = None  # without it, the results are unknown
    # How its result can stop changing evenly with its sources: the letter of two that it compares, or "mask" or "shift"
    kink: str = ""
    lane_bytes: int = 0  # of a memory access, which reads a pointer's two words, an offset and a constant offset


@cache
def steps_of(line: str) -> tuple[Step, ...]:
    if " :: " in line:
        # The halves of a dual instruction read before either writes, so the first writes by way of NULL's neighbour.
        (first,), (second,) = (steps_of(half.replace("v_dual_", "v_")) for half in line.split(" :: "))
        if first.writes[0] not in second.reads:
            return first, second
        held = Step(first.opcode, (NULL + 1,), first.reads, first.evaluate)
        return held, second, Step("v_mov_b32", first.writes, (NULL + 1,), lambda value: (value,))
    opcode, _, rest = line.partition(" ")
    opcode = opcode.removesuffix("_e32").removesuffix("_e64")
    operands = [each.partition(" ")[0] for each in rest.split(", ")]
    if access := _MEMORY.match(opcode):
        return (_access(opcode, operands, rest, int(access[2]) // 8),)
    if opcode.startswith(("ds_store", "global_")) or not (_registers(operands[0]) or "cmp" in opcode):
        return ()
    if opcode.startswith("ds_"):
        return (Step(opcode, _registers(operands[0]), ()),) if re.search("load|rtn|permute|swizzle", opcode) else ()
    if saved := re.fullmatch(r"(s_\w+)_saveexec(_b32)", opcode):
        combine = f"{saved[1]}{saved[2]} exec_lo, {operands[1]}, exec_lo"
        return *steps_of("s_mov_b32 m0, exec_lo"), *steps_of(combine), *steps_of(f"s_mov_b32 {operands[0]}, m0")
    return (_computation(opcode, operands, modified=bool(re.search(r"clamp|op_sel|\.h|mul:|div:", rest))),)


def is_pointer(upper: Value) -> TypeGuard[int]:
    return isinstance(upper, int) and upper >> 20 == FIRST_BUFFER >> 20


def per_lane(value: int | tuple[int, ...]) -> Sequence[int]:
    return value if isinstance(value, tuple) else (value,) * LANES


def first_active(value: Value, active: int) -> int | None:
    return value[max(0, (active & -active).bit_length() - 1)] if isinstance(value, tuple) else value


def packed(lanes: Sequence[int]) -> int | tuple[int, ...]:
    return lanes[0] if lanes.count(lanes[0]) == len(lanes) else tuple(lanes)


@lru_cache(1 << 14)
def merged(old: Value, new: Value, active: int) -> Value:
    if old is None or new is None:
        return new if active else old
    return packed(
        [b if active >> lane & 1 else a for lane, (a, b) in enumerate(zip(per_lane(old), per_lane(new), strict=True))]
    )


@cache
def _registers(operand: str) -> tuple[int, ...]:
    if match := _REGISTER.fullmatch(operand):
        first = {"s": 0, "v": VGPRS, "ttmp": TTMP}[match[1]]
        return tuple(range(first + int(match[2]), first + int(match[3] or match[2]) + 1))
    return (VCC, VCC + 1) if operand == "vcc" else (_NAMED[operand],) if operand in _NAMED else ()


def _words(operand: str, count: int = 1) -> tuple[int | Constant, ...]:
    if operand not in ("null", "off") and (registers := _registers(operand)):
        return registers
    if re.fullmatch(r"-?\d+\.\d+", operand):
        return (Constant(encode("f", float(operand))),) * count
    if not re.fullmatch(r"-?(0x)?[\da-f]+|null|off", operand):
        return (Constant(None),) * count
    value = 0 if operand in ("null", "off") else int(operand, 0)
    return tuple(Constant(value >> 32 * index & WORD) for index in range(count))


def _access(opcode: str, operands: list[str], rest: str, size: int) -> Step:
    found = re.search(r"offset:(\S+)", rest)
    constant = int(found[1], 0) if found else 0
    writes = _registers(operands.pop(0)) if "load" in opcode or "ATOMIC_RETURN" in rest else ()
    if opcode.startswith("s_"):
        pointer, offset = operands[0], operands[1]
        if not _registers(offset):
            offset, constant = "0", int(offset, 0)
    else:
        pointer, offset = (operands[0], "0") if operands[-1] == "off" else (operands[-1], operands[0])
    return Step(opcode, writes, (*_words(pointer, 2), *_words(offset), Constant(constant)), lane_bytes=size)


def _computation(opcode: str, operands: list[str], modified: bool) -> Step:
    scalar = opcode.startswith("s_")
    if opcode in _ACROSS_LANES:
        return Step(opcode, _registers(operands[0]), (*sum(map(_words, operands[1:]), ()), EXEC), _ACROSS_LANES[opcode])
    if "cmpx" in opcode or (scalar and "cmp" in opcode):
        operands = ["scc" if scalar else "exec_lo", *operands]
    elif scalar and opcode.endswith(("co_u32", "co_ci_u32")):
        operands.insert(1, "scc")
    if opcode.startswith(("s_addk", "s_mulk")):
        operands.insert(1, operands[0])
    elif _READS_ITS_RESULT.match(opcode):
        operands.append(operands[0])
    sets_scc, operation = bool(_SETS_SCC_IF_NOT_ZERO.match(opcode)), operation_of(opcode)
    count = len(operation.results) if operation else 1 + opcode.startswith("v_div_scale")
    writes = sum(map(_registers, operands[:count]), ()) + (SCC,) * (sets_scc or bool(_SPOILS_SCC.match(opcode)))
    if not operation or modified:
        return Step(opcode, writes, ())
    sources = [*operands[count:], "scc" if scalar else "vcc_lo"][: len(operation.sources)]
    signs = tuple("".join(re.findall(r"^-(?=[sv|])|\|$", each)) for each in sources)
    reads = [
        word
        for letter, each, sign in zip(operation.sources, sources, signs, strict=True)
        for word in _words(each.strip("-|") if sign else each, 1 + letter.isupper())
    ]
    evaluate = _evaluator(opcode, signs, sets_scc, len(writes))
    return Step(opcode, writes, (*reads, EXEC), evaluate, _kink(opcode, operation))


def _kink(opcode: str, operation: Operation) -> str:
    if operation.compares or re.fullmatch(r"[sv]_m(in|ax)_[iu]32", opcode):
        return operation.sources[0]
    return "mask" if re.fullmatch(r"[sv]_(and|or|and_not1)_b32", opcode) else "shift" * (opcode in _SHIFTS)


@cache
def _evaluator(opcode: str, signs: tuple[str, ...], sets_scc: bool, count: int) -> Evaluate:
    """Waves repeat each other's values, so most evaluations are look-ups."""
    operation = operation_of(opcode)
    assert operation

    @lru_cache(1 << 12)
    def evaluate(*values: Any) -> tuple[Value, ...]:
        *words, active = values
        if "mad_co" in opcode and words[-1] is None and None not in words[:-1]:  # a sum of 32 bits, in a pair
            results = _from_lanes(operation, [*words[:-1], 0], signs, active)[:1]
        elif opcode == "v_add_co_u32" and (sums := _sum_without_carry(*words)) is not None:
            results = [sums, 0]
        elif None in words:
            results = _from_unknowns(opcode, words, active)
        else:
            results = _from_lanes(operation, words, signs, 1 if opcode.startswith("s_") else active)
        if sets_scc and results:
            results.append(None if None in results else int(any(results)))
        return (*results, *repeat(None, count - len(results)))

    return evaluate


def _sum_without_carry(first: Value, second: Value) -> Value:
    """A short cut for the operation that makes most addresses, and so is seldom repeated."""
    if first is None or second is None:
        return None
    sums = list(map(operator.add, per_lane(first), per_lane(second)))
    return packed(sums) if max(sums) <= WORD else None


def sources_of(letters: str, words: Sequence[Any], lanes: int = LANES) -> list[Sequence[Any]]:
    """Each source's value in each lane."""
    sources, remaining = list[Sequence[Any]](), iter(words)
    for letter in letters:
        word = next(remaining)
        bits = [word >> lane & 1 for lane in range(lanes)] if letter == "c" else per_lane(word)[:lanes]
        if letter.isupper():
            bits = [low | high << 32 for low, high in zip(bits, per_lane(next(remaining)), strict=False)]
        if letter == "i":
            bits = [(each ^ 1 << 31) - (1 << 31) for each in bits]
        sources.append([decode(letter, each) for each in bits] if letter in "fIhj" else bits)
    return sources


def _from_lanes(operation: Operation, words: list[Any], signs: tuple[str, ...], active: int) -> list[Value]:
    if "c" in operation.sources and (mask := words[-1] & active) in (0, active):  # a mask is the last source
        words = [*words[:-1], WORD * bool(mask)]
    uniform = tuple not in map(type, words) and ("c" not in operation.sources or words[-1] in (0, WORD))
    sources = sources_of(operation.sources, words, 1 if uniform else LANES)
    for index, sign in enumerate(signs):
        if sign:
            sources[index] = [(abs(x) if "|" in sign else x) * (-1 if "-" in sign else 1) for x in sources[index]]
    lanes, results = list(map(operation.compute, *sources)), list[Value]()
    columns = zip(*lanes, strict=True) if len(operation.results) > 1 else [lanes]
    for letter, column in zip(operation.results, columns, strict=True):
        if letter == "c":
            results.append(active & (-column[0] if uniform else sum(1 << i for i, bit in enumerate(column) if bit)))
        elif letter in "uU":
            results += [packed([x >> shift & WORD for x in column]) for shift in (0, 32)[: 1 + (letter == "U")]]
        else:
            results.append(packed([encode(letter, x) for x in column]))
    return results


def _from_unknowns(opcode: str, words: list[Any], active: int) -> list[Value]:
    """The results that the known sources alone decide. A mask's bits count only in the active lanes."""
    known, firsts = [word for word in words if isinstance(word, int)], [first_active(word, active) for word in words]
    if _ADDS.match(opcode) and (upper := next(filter(is_pointer, firsts), None)):
        # Of a result of two words, it is the second, unless it was the lower word of the addend.
        wide = opcode.endswith("_u64") or ("mad_co" in opcode and upper == firsts[-1])
        return [None, upper] if wide else [upper]
    if opcode.endswith("mov_b64"):
        return words
    if opcode.startswith(("s_cselect", "v_cndmask")):
        *choices, condition = words
        first, second = choices[: len(choices) // 2], choices[len(choices) // 2 :]
        if condition is None or (opcode[0] == "v" and condition & active not in (0, active)):
            return [a if a == b else None for a, b in zip(first, second, strict=True)]
        return first if (condition if opcode[0] == "s" else not condition & active) else second
    full = next((word for word in known if active and word & active == active), None)
    if (opcode == "s_and_b32" and 0 in known) or (opcode.startswith("v_cmp") and not active):
        return [0]
    if opcode == "s_and_not1_b32" and (words[0] == 0 or (full and words[0] is None)):
        return [0]
    return [full] if opcode == "s_or_b32" and full else []


def _read_lane(value: Value, lane: Value) -> tuple[Value]:
    return (value if not isinstance(value, tuple) else value[lane % LANES] if isinstance(lane, int) else None,)


@lru_cache(1 << 8)
def _count_lanes_below(mask: Any, start: Any, _: int) -> tuple[Value]:
    if mask is None or start is None:
        return (None,)
    pairs = enumerate(zip(per_lane(mask), per_lane(start), strict=True))
    return (packed([(bits & (1 << lane) - 1).bit_count() + own & WORD for lane, (bits, own) in pairs]),)


_ACROSS_LANES: dict[str, Evaluate] = {
    "v_readfirstlane_b32": lambda value, active: (first_active(value, active),),
    "v_readlane_b32": lambda value, lane, _: _read_lane(value, lane),
    "v_mbcnt_lo_u32_b32": _count_lanes_below,
}
