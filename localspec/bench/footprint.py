"""Start-up time and memory."""

import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from localspec.bench.command import COMMAND
from localspec.errors import LocalspecError


def seconds_to_first_token(model: str, engine_flags: Sequence[str]) -> float:
    """From starting a fresh `localspec run` on a short prompt to the first byte that it prints."""
    command = [*COMMAND, "run", *engine_flags, "-n", "1", "--", model, "Hello"]
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        if process.returncode:
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2].removeprefix("localspec: ")
            raise LocalspecError(f"The timed start of 'localspec run' ended with status {process.returncode}. {cause}")
    return seconds


def reset_peak() -> int:
    """To the present RSS, which it returns."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_resident_bytes()


def peak_resident_bytes() -> int:
    """This process's peak RSS, which includes mapped files."""
    # getrusage counts the peak of the parent too, from before the exec.
    if match := re.search(r"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE):
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
