"""Walks a program's ops in fp32 with PyTorch."""

import numpy as np
import torch

from localspec.backends.device import LoadProgress
from localspec.backends.host import available_memory
from localspec.backends.host_device import HostDevice
from localspec.backends.placement import Placement
from localspec.backends.reference import attention, delta_rule, projections, rows, sampling, streams, vision
from localspec.backends.reference.frame import Frame, decode
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.batch import Batch
from localspec.program.draft_head import DraftHead
from localspec.program.operands import WeightRows
from localspec.program.planner import plan_memory
from localspec.program.recorder import Program

_FUNCTIONS = {
    ops.Embed: rows.embed,
    ops.SaveHidden: rows.save_hidden,
    ops.LoadHidden: rows.load_hidden,
    ops.Concat: rows.concat,
    ops.Convolve: rows.convolve,
    ops.Normalize: rows.normalize,
    ops.Unary: rows.unary,
    ops.DilatedConv: rows.dilated_conv,
    ops.MixStreams: streams.mix_streams,
    ops.AddToStreams: streams.add_to_streams,
    ops.GateStreams: streams.gate_streams,
    ops.LayerNorm: vision.layer_norm,
    ops.PadHeads: vision.pad_heads,
    ops.AddPositions: vision.add_positions,
    ops.EmbedImages: vision.embed_images,
    ops.Project: projections.project,
    ops.Swiglu: projections.swiglu,
    ops.Experts: projections.experts,
    ops.DeltaRule: delta_rule.delta_rule,
    ops.CommitState: delta_rule.commit_state,
    ops.RopeAngles: attention.rope_angles,
    ops.WriteKv: attention.write_kv,
    ops.Attend: attention.attend,
    ops.WriteIndex: attention.write_index,
    ops.SelectBlocks: attention.select_blocks,
    ops.Trim: sampling.trim,
    ops.Propose: sampling.propose,
    ops.Verify: sampling.verify,
}


class ReferenceDevice(HostDevice):
    prefill_rows = 256

    def __init__(self, torch_device: str, threads: int) -> None:
        super().__init__()
        try:
            self._device = torch.device(torch_device)
            torch.zeros(1, device=self._device).item()
        except Exception as error:  # PyTorch raises a different class for each kind of missing device
            reason = str(error).strip().partition("\n")[0]
            raise LocalspecError(f"PyTorch cannot use the device {torch_device!r}: {reason}") from None
        torch.set_num_threads(threads)
        self.description = f"torch ({self._device})"
        self.threads = threads
        self._decoded: dict[tuple[WeightRows, int], torch.Tensor] = {}

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        plan = plan_memory(placement.programs)
        buffer_bytes = sum(buffer.size_bytes for buffer in plan.buffers)
        sizes = {
            (each, expert): 4 * len(each.rows) * each.inputs
            for each in plan.matrices
            if not isinstance(each.tensor, DraftHead)  # here every output is worked out in full
            for expert in range(each.experts)
        }
        self._allocate(plan)
        # Weights that do not fit in half the room are decoded again by each op that reads them.
        on_card = self._device.type == "cuda"
        room = (torch.cuda.mem_get_info(self._device)[0] if on_card else available_memory() - buffer_bytes) // 2
        done, total = 0, sum(sizes.values())
        for key, size in sizes.items():
            done += size
            if done <= room:
                self._decoded[key] = decode(*key).to(self._device)
            progress(done, total)

    def for_vision(self, placement: Placement) -> "ReferenceDevice":
        return ReferenceDevice(str(self._device), self.threads)

    def arithmetic(self, *, drafting: bool = False) -> object:
        return [self.description, torch.__version__, torch.backends.cpu.get_cpu_capability(), self.threads]

    def close(self) -> None:
        super().close()
        self._decoded.clear()

    def _execute(self, program: Program, batch: Batch) -> None:
        """One sequence at a time, which defines what the kernels' batching must equal."""
        for span in batch.spans:
            own = {each: np.split(array, each.slots)[span.slot % each.slots] for each, array in self.arrays.items()}
            frame = Frame(span, self._device, own, self._decoded)
            with torch.inference_mode():
                for op in program.ops:
                    _FUNCTIONS[type(op)](op, frame)  # type: ignore[operator]
                    if isinstance(op, ops.Trim) and not frame.span.rows:
                        break
