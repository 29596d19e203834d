"""Makes a real worker hang, or only seem to. A prompt, or the file that FAULT_IN_LOAD names, says how."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from localspec.engine.engine import Engine
from localspec.engine.events import Progress, Round, Started

LIMIT_SECONDS = 2.0  # the watchdog's, in these tests
LONG_SECONDS = LIMIT_SECONDS + 1.5


def _spin_lock(library):
    lock = ctypes.c_int()
    library.pthread_spin_init(ctypes.byref(lock), 0)
    for _ in range(2):
        library.pthread_spin_lock(ctypes.byref(lock))


def _hang_beside_a_stopped_helper():
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    helper.send_signal(signal.SIGSTOP)
    Path(os.environ["FAULT_HELPER"]).write_text(str(helper.pid))
    _spin_lock(ctypes.PyDLL(None))


def _wait_for_a_lock():
    from localspec.files.disk import exclusive_lock

    path = Path(os.environ["FAULT_IN_LOAD"]).with_name("lock")
    held = threading.Event()

    def hold():
        with exclusive_lock(path):
            held.set()
            time.sleep(LONG_SECONDS)

    threading.Thread(target=hold).start()
    held.wait()
    with exclusive_lock(path):
        pass


def _wait_for_the_hub():
    from types import SimpleNamespace

    from localspec.hub import download
    from localspec.hub.sources import Repo

    download.HfApi.model_info = lambda *_, **__: time.sleep(LONG_SECONDS) or SimpleNamespace(sha="a", siblings=())
    download.list_repo(Repo("mock/model"))


def _compile_in_process():
    from localspec.backends.gpu.runtime import cuda_build

    cuda_build.find_nvcc, cuda_build.find_nvrtc = lambda: None, lambda: Path("nvrtc")
    cuda_build.compile_with_nvrtc = lambda *_: time.sleep(LONG_SECONDS)
    cuda_build.compile_source(Path("kernels.hip"), "sm_90", False)


def _take_small_steps():
    from localspec.backends.liveness import note_progress

    for _ in range(10):
        time.sleep(LONG_SECONDS / 10)
        note_progress()


HANGS = {
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "deadlock": lambda: threading.Event().wait(),
    "spin": lambda: _spin_lock(ctypes.CDLL(None)),  # the other threads go on
    "spin-with-the-gil": _hang_beside_a_stopped_helper,
}
SLOW_STEPS = {
    "lock": _wait_for_a_lock,
    "hub": _wait_for_the_hub,
    "nvrtc": _compile_in_process,
    "child": lambda: subprocess.run([sys.executable, "-c", f"import time; time.sleep({LONG_SECONDS})"], check=True),
    "steps": _take_small_steps,
}


def _lengthen_next_pass(device):
    """It repeats the pass's ops, until one call into the kernels outlasts the limit."""

    def execute(program, span):
        del device._execute
        ops, repeats, seconds = device._programs[program], 1, LONG_SECONDS
        while repeats == 1 or seconds < LONG_SECONDS - 0.5:
            repeats = int(repeats * min(max(LONG_SECONDS / seconds, 2), 100))
            device._programs[program] = device._ffi.new("ls_op[]", list(ops) * repeats)
            start = time.monotonic()
            device._execute(program, span)
            seconds = time.monotonic() - start
        device._programs[program] = ops

    device._execute = execute


class FaultyEngine(Engine):
    _words, _stage, _slow = "", None, False

    def __init__(self, options, progress):
        super().__init__(options, progress)
        path = Path(os.environ.get("FAULT_IN_LOAD", ""))
        if path.is_file() and (names := path.read_text().split()):
            path.write_text(" ".join(names[1:]))  # one for each load
            import localspec.backends.gpu.runtime.cuda_build
            import localspec.hub.download  # noqa: F401 (slow imports come before the limit is lowered)

            progress(Progress("load", "fault", 0, 1))
            (HANGS | SLOW_STEPS)[names[0]]()

    def prepare(self, request):
        if request.prompt == "unpreparable":
            HANGS["deadlock"]()
        self._words = str(request.prompt)
        self._slow = self._slow or self._words in ("deaf", "slowly")
        if "long-pass" in self._words:
            _lengthen_next_pass(self.device)
        return super().prepare(request)

    def abort(self, request_id):
        if "deaf" not in self._words:
            super().abort(request_id)

    def step(self):
        for name, hang in HANGS.items():
            if f"{name} in {self._stage}" in self._words:
                hang()
        time.sleep(0.05 * self._slow)
        events = super().step()
        for _, event in events:
            self._stage = {Started: "prefill", Progress: self._stage, Round: "decode"}.get(type(event))
        return events

    def answer(self, query):
        if "unanswerable" in str(query):
            HANGS["deadlock"]()
        return super().answer(query)
