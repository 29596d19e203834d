"""What the built code says of each kernel: its resources, its arguments and its instructions."""

from dataclasses import dataclass

from localspec.cost_model.machine_code import read_kernel_blocks, read_metadata


@dataclass(frozen=True)
class Argument:
    kind: str  # by_value, or hidden_* for those that the runtime fills in
    offset: int
    size: int


@dataclass(frozen=True)
class KernelInfo:
    lds_bytes: int
    scratch_bytes: int  # a lane
    vgpr_spills: int
    sgpr_spills: int
    most_threads: int
    wave_size: int
    arguments: tuple[Argument, ...]


def read_kernels(path):
    return {name: _kernel_info(kernel) for name, kernel in read_metadata(path).items()}


def split_assembly(assembly):
    """The instructions of each function."""
    kernels = read_kernel_blocks(assembly)
    return {name: [line for block in blocks for line in block.instructions] for name, blocks in kernels.items()}


def _kernel_info(kernel):
    return KernelInfo(
        lds_bytes=kernel[".group_segment_fixed_size"],
        scratch_bytes=kernel[".private_segment_fixed_size"],
        vgpr_spills=kernel[".vgpr_spill_count"],
        sgpr_spills=kernel[".sgpr_spill_count"],
        most_threads=kernel[".max_flat_workgroup_size"],
        wave_size=kernel[".wavefront_size"],
        arguments=tuple(Argument(each[".value_kind"], each[".offset"], each[".size"]) for each in kernel[".args"]),
    )
