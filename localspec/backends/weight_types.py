"""The weight types that the native kernels decode: those of kernels/formats/formats.h."""

from gguf import GGMLQuantizationType

from localspec.errors import LocalspecError
from localspec.program.planner import MemoryPlan

_NAMES = """F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_XXS IQ2_XS
IQ2_S IQ1_S IQ1_M MXFP4 NVFP4"""
NATIVE_TYPES = [GGMLQuantizationType[name] for name in _NAMES.split()]


def require_supported(plan: MemoryPlan) -> None:
    for tensor in (*(source.tensor for source in plan.matrices), *(table.tensor for table in plan.tables)):
        if tensor.type not in NATIVE_TYPES:
            raise LocalspecError(
                f"The tensor {tensor.name} is of type {tensor.type.name}, for which localspec has no kernel.\n"
                "Use a file in another quantization, such as Q8_0 or Q4_K_M."
            )
