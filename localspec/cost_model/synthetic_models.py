"""The programs of the 27B and its drafters, recorded from sparse synthetic models for a card that need not be there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from localspec.backends.gpu.capacity import PREFILL_ROWS
from localspec.engine.loading.planning import record_model
from localspec.engine.loading.sources import open_files
from localspec.engine.requests import EngineOptions
from localspec.gguf.synthetic.writer import write_synthetic_model
from localspec.program.recorder import Program


@dataclass(frozen=True)
class Programs:
    prefill: Program
    verify: Program
    mtp: Sequence[Program]  # reading real positions, and one step
    dflash: Sequence[Program]  # reading real positions, and one block


def record_programs(folder: Path, kind: str, cache_type: str, context: int, parallel: int = 1) -> Programs:
    """With both drafters loaded, so the target exports its states for both."""
    model, drafter = (str(synthetic_model(folder, each)) for each in (kind, "DFlash2"))
    options = EngineOptions(
        model, draft=f"mtp,{drafter}", parallel=parallel, cache_type_k=cache_type, cache_type_v=cache_type
    )
    programs = record_model(options, open_files(options), context, PREFILL_ROWS)
    mtp, dflash = (each.programs[:2] for each in programs.drafters)
    return Programs(programs.prefill, programs.verify, mtp, dflash)


def synthetic_model(folder: Path, kind: str) -> Path:
    path = folder / f"{kind}.gguf"
    if not path.exists():
        write_synthetic_model(path, kind)
    return path
