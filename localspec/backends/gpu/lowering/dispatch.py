"""What the families of ops share. Each registers its ops with `calls_for`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import Literal, Self

from localspec.backends.gpu.calls import Call, ceil_div
from localspec.backends.gpu.variants import Variants
from localspec.program import ops
from localspec.program.operands import Tensor
from localspec.program.recorder import PassKind, Program

ROW_THREADS = 256
# With these, the shortest prefill has a workgroup on each pair of compute units. More would only cost workspace.
_PREFILL_ATTENTION_GROUPS, _PREFILL_SPLITS = 32, 8
# Each split that has any chunk reads the queries and writes a result. So a prompt takes one for each 1,024 positions.
_PREFILL_STRIPE = 32


@dataclass(frozen=True)
class Arithmetic:
    """All that fixes a program's precision and the order of its sums. The row count of a pass has no part in it."""

    matmul: Literal["gemv", "gemm_f16", "gemm_int8"]
    attention_groups: int  # KV heads times splits, unless that takes more than most_splits
    most_splits: int = 32  # merge_splits has a lane for each
    stripe: int = 1  # consecutive chunks of the KV cache that go to one split
    stream_kv_cache: bool = False
    small_tile_rows: int = Variants.small_tile_rows  # changes no bit
    halve_delta_rule: bool = False  # nor does this
    gemv_kernel: str = "gemv"  # or another that gives its bits
    gemv_waves: int = 0  # of a workgroup; with 0, each matrix's shape decides

    @classmethod
    def of(cls, program: Program, variants: Variants) -> Self:
        if program.kind is PassKind.DECODE:
            return cls(
                "gemv",
                variants.attention_groups,
                stream_kv_cache=variants.stream_kv_cache,
                gemv_kernel=variants.gemv_kernel,
                gemv_waves=variants.gemv_waves,
            )
        return cls(
            "gemm_int8" if variants.int8_prefill else "gemm_f16",
            _PREFILL_ATTENTION_GROUPS,
            _PREFILL_SPLITS,
            _PREFILL_STRIPE,
            small_tile_rows=variants.small_tile_rows,
            halve_delta_rule=variants.halve_delta_rule,
        )


@singledispatch
def calls_for(op: ops.Op, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    """`rows`, the op's own, sizes grids and workspaces. It may choose only among launches that give the same bits."""
    raise TypeError(f"{type(op).__name__} has no GPU kernel")


def by_column_pairs(kernel: str, op: object, width: int, *grid: int, converts: Tensor | None = None) -> Call:
    """A thread for each two columns. `op` is an op, or its fields."""
    return Call(kernel, (ceil_div(width, 2 * ROW_THREADS), *grid), ROW_THREADS, {"op": op}, converts)
