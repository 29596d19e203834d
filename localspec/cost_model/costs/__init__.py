"""The least that one launch can cost on an R9700.

Each byte counts once, however many waves read it. Cycles are those of the marked loops alone: what a kernel does before
and after them, and every wait but the GEMM's for its weights, is left to the fixed price of a launch.
"""

from localspec.cost_model.costs import attention, delta_rule, matmuls, rows, sampling
from localspec.cost_model.costs.model import Cost, cost_of

__all__ = ["Cost", "attention", "cost_of", "delta_rule", "matmuls", "rows", "sampling"]
