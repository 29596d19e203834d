"""What others have measured on the R9700, beside what the cost model gives our kernels for the same work.

The kernels differ, so agreement shows only that the model's scale is right. An "input" is also one of its rates.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.checks import speeds
from localspec.backends.gpu.lowering import lower
from localspec.backends.gpu.packing import packed_bytes
from localspec.backends.gpu.variants import Variants
from localspec.cost_model.pricing import Cost, Range, price, seconds_of
from localspec.cost_model.workloads import SHORT, Deployment, Setup
from localspec.program.batch import Batch, Span
from localspec.program.operands import MAX_DECODE_ROWS, Matrix
from localspec.program.recorder import PassKind

_RATED_BYTES_A_SECOND = 640e9


@dataclass(frozen=True)
class Anchor:
    name: str
    role: Literal["prediction", "partly input"]
    published: Range  # its two ends, which are equal if one figure was given
    projected: Range

    @property
    def miss(self) -> float:
        """Of the projection's middle, as a share of the published middle."""
        return self.projected.middle / self.published.middle - 1


def anchors(folder: Path) -> list[Anchor]:
    return [*_matmuls(), *_rounds(Deployment(folder, Setup()))]


def _matmuls() -> Iterator[Anchor]:
    size, seconds = _gemv(speeds.Shape("alone", 4096, 14336))
    yield Anchor("llama.cpp: a matmul of 8 columns, GB/s", "prediction", Range(595, 570), size / 1e9 / seconds)
    size, seconds = _gemv(replace(speeds.DOWN, inputs=16384))
    yield Anchor("saber: a cold 47 MB matrix at 210 W, GB/s", "partly input", Range(493, 493), size / 1e9 / seconds)
    yield Anchor("Best 8-bit GEMMs, TFLOP/s", "partly input", Range(237, 160), _gemm(Type.Q4_K, int8=True))
    yield Anchor(
        "hipBLASLt in f16 (RX 9070 XT), TFLOP/s", "prediction", Range(113.5, 113.5), _gemm(Type.F16, int8=False)
    )


def _rounds(deployment: Deployment) -> Iterator[Anchor]:
    short = deployment.round(SHORT)
    matmuls = [(call, cost) for call, cost in short.target if "outputs" in call.arguments]
    share = 100 * sum(_weight_bytes(call) for call, _ in matmuls) / _RATED_BYTES_A_SECOND / seconds_of(matmuls)
    yield Anchor("llama.cpp: matmuls in the 27B, % of 640 GB/s", "prediction", Range(86, 86), share)
    yield Anchor("saber: a round with DFlash2, ms", "prediction", Range(34, 35.6), short.seconds * 1000)
    for context, ms in ((SHORT, 37), (16_000, 40), (61_000, 44.8), (123_000, 56.3)):
        name = f"TensorFold: a round of 12 rows at {context // 1000}k, ms"
        yield Anchor(name, "prediction", Range(ms, ms), deployment.round(context, 11).seconds * 1000)


def _weight_bytes(call: Call) -> int:
    return sum(packed_bytes(each.source) for each in call.arguments["outputs"]["segments"] if isinstance(each, Matrix))


def _matmul(kind: Type, shape: speeds.Shape, rows: int, pass_kind: PassKind, int8: bool = False) -> tuple[Call, Cost]:
    """The launch that multiplies, without those that prepare its operands."""
    most = max(rows, MAX_DECODE_ROWS)
    program = replace(speeds.matmul_chain(kind, replace(shape, cycled_bytes=1), most, 1), kind=pass_kind)
    [last] = price(lower(program, most, Variants(int8_prefill=int8))[-1:], program.limits, Batch(Span(0, rows)))
    return last


def _gemv(shape: speeds.Shape) -> tuple[int, Range]:
    call, cost = _matmul(Type.Q4_K, shape, speeds.ROWS, PassKind.DECODE)
    return _weight_bytes(call), cost.seconds


def _gemm(kind: Type, int8: bool, rows: int = 2048) -> Range:
    shape = speeds.GATE_AND_UP
    _, cost = _matmul(kind, shape, rows, PassKind.PREFILL, int8)
    return 4 * rows * shape.inputs * shape.outputs / 1e12 / cost.seconds
