"""The cost model's reader of gfx1201 assembly.

It reads only what the build's pinned compiler wrote. So an input is one of the kernels' own instructions, with other
registers and literals, and values for what it reads.
"""

import random
import re
from contextlib import contextmanager

from fuzz.mutation import Choices
from localspec.backends.gpu import modules
from localspec.cost_model.machine_code import read_blocks
from localspec.cost_model.tracing.instructions import EXEC, FIRST_BUFFER, LANES, REGISTERS, Constant, steps_of
from localspec.cost_model.tracing.operations import WORD

_OPERAND = re.compile(r"(?<![\w:.])(?:([sv])(?:\d+|\[(\d+):(\d+)\])|(?<!-)-?(?:0x[\da-f]+|\d+))(?![\w.])")
_FLOATS = (0x3F800000, 0x7F7FFFFF, 0x7F800000, 0xFF800000, 0x7FC00000)
_WORDS = (0, 1, 31, 32, 0xFFFF, 1 << 31, WORD, FIRST_BUFFER, *_FLOATS)


def seeds():
    return [random.Random(seed).randbytes(64) for seed in range(8)]


def _respelled(operand, choices):
    if not operand[1]:
        return choices.pick(operand[0], "0", "64", "-16", "0x7fffffff", "0xffffffff")
    count = int(operand[3] or 0) - int(operand[2] or 0)
    first = choices.pick(0, 2, (105 if operand[1] == "s" else 255) - count)
    return f"{operand[1]}[{first}:{first + count}]" if count else f"{operand[1]}{first}"


def _value(register, choices):
    """Only a vector register differs by lane, and the mask of active lanes is known."""
    if isinstance(register, Constant):
        return register.word
    if register >= REGISTERS // 2 and choices.one_in(3):
        return tuple(choices.pick(*_WORDS) + lane & WORD for lane in range(LANES))
    return None if register != EXEC and choices.one_in(5) else choices.pick(*_WORDS)


@contextmanager
def target(folder):
    examples = {}  # one for each opcode and kinds of operand
    for line in dict.fromkeys(re.findall(r"(?m)^\t([a-z]+_.*)", modules.assembly())):
        examples.setdefault(re.sub(r" \S*?\d[^\s,]*", lambda each: each[0][:2], line), line)
    lines = [*examples.values()]

    def run(data):
        """Each result is a word, a word for each lane, or unknown."""
        choices, line = Choices(data[2:]), lines[int.from_bytes(data[:2]) % len(lines)]
        [block] = read_blocks(".LBB0_1:\n\t" + _OPERAND.sub(lambda each: _respelled(each, choices), line))
        for step in (step for each in block.instructions for step in steps_of.__wrapped__(each)):
            assert all(0 <= each < REGISTERS for each in (*step.writes, *step.reads) if isinstance(each, int))
            results = step.evaluate(*(_value(each, choices) for each in step.reads)) if step.evaluate else ()
            assert not step.evaluate or len(results) == len(step.writes), line
            for result in filter(None, results):
                assert isinstance(result, int) or len(result) == LANES, line
                assert all(0 <= word <= WORD for word in ([result] if isinstance(result, int) else result)), line

    yield run
