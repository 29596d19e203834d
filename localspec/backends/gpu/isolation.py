"""Runs a card's self-test in a process of its own: AMD's runtime answers a memory fault by aborting."""

import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import cast

from localspec.backends.gpu import self_test
from localspec.backends.gpu.cards import open_driver
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.driver import Kind
from localspec.backends.gpu.link_trial import try_link
from localspec.backends.gpu.self_test import Check, SelfTest
from localspec.backends.gpu.variants import Variants
from localspec.errors import LocalspecError

LIMIT_SECONDS = 900
CHILD_CODE = "import sys; from localspec.backends.gpu.isolation import write_report; write_report(*sys.argv[1:])"


def isolated_report(kind: Kind, index: int, safe: bool, peer: int | None = None) -> SelfTest:
    """Of a card, or of its link to a peer. A crash, an error or a hang becomes a failed check."""
    cards = str(index) if peer is None else f"{index},{peer}"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [sys.executable, "-P", "-c", CHILD_CODE, kind, cards, "safe" if safe else "fast", str(result)]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=LIMIT_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return _unfinished(f"it was stopped after {LIMIT_SECONDS} seconds")
        if done.returncode == 0:
            return cast(SelfTest, pickle.loads(result.read_bytes()))
    last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    crash = [f"it crashed ({signal.strsignal(-done.returncode)})"] if done.returncode < 0 else []
    return _unfinished(": ".join(crash + last_words) or f"it ended with status {done.returncode}")


def write_report(kind: Kind, cards: str, kernels: str, path: str) -> None:
    indexes, safe = list(map(int, cards.split(","))), kernels == "safe"
    try:
        report = link_report(kind, indexes, safe) if indexes[1:] else self_test.full_report(kind, indexes[0], safe)
    except LocalspecError as error:
        report = _unfinished(" ".join(str(error).splitlines()))
    Path(path).write_bytes(pickle.dumps(report))


def link_report(kind: Kind, indexes: list[int], safe: bool) -> SelfTest:
    def open_card(card: int) -> GpuDevice:
        return GpuDevice(open_driver(kind, indexes[card]), 1, Variants(), safe=safe)

    link = try_link(open_card, safe_kernels=safe)
    latencies = " and ".join(f"{value:.0f} us the {way} way" for way, value in link.microseconds.items())
    detail = f"{latencies}, for 8 rows of 5,120" + (f"; {link.why_not_fast}" if link.why_not_fast else "")
    return SelfTest(checks=[Check(f"the {link.way} exchange is in use", True, detail)], speeds=[])


def _unfinished(reason: str) -> SelfTest:
    return SelfTest(checks=[Check("the self-test runs to its end", False, reason)], speeds=[])
