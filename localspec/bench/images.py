"""Times a model's vision tower, beside llama.cpp's, and measures how its memory grows with an image."""

import io
import math
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import PIL.Image

from localspec.bench.footprint import peak_resident_bytes, reset_peak
from localspec.bench.llama_server import cause_in, clean_environment
from localspec.bench.tables import method_section, table
from localspec.engine.engine import Engine
from localspec.engine.events import Progress
from localspec.engine.requests import Chat, EngineOptions, Image, Request
from localspec.errors import LocalspecError

VERSION = 1
TOKENS = 1024  # of the image that is timed
GRIDS = ((16, 16), (16, 32), (32, 32), (32, 64))  # in tokens, smallest first

_TOKEN_SIZE = 32
_PEER_TIME = re.compile(r"(?:encoded|encoding done) in (\d+) ms")


@dataclass(frozen=True)
class Encoding:
    tokens: int
    seconds: float
    longest_step_seconds: float  # that another request could have waited for
    host_bytes: int  # the rise of the process's peak, since the model was loaded


@dataclass(frozen=True)
class ImageResults:
    version: int
    mmproj: str
    device: str
    sizes: list[Encoding]
    seconds: list[float]  # of each turn, on TOKENS
    peer_seconds: list[float]


def measure_images(
    options: EngineOptions,
    peer: Path | None,
    turns: int,
    quick: bool,
    report: Callable[[Progress], None],
    step: Callable[[str, int, int], None],
) -> ImageResults:
    """`peer` is the folder of llama.cpp's commands."""
    grids, side = GRIDS[: 2 if quick else None], math.isqrt(TOKENS)
    most = max(TOKENS, *map(math.prod, grids))
    options = replace(options, context=options.context or 2 * most, mmproj=options.mmproj or "auto", draft="none")
    with Engine(options, report) as engine, tempfile.TemporaryDirectory() as folder:
        (timed := Path(folder, "image.png")).write_bytes(_noise(side, side))
        files, encodings, ours, theirs = [_noise(*grid) for grid in grids], [], [], []
        loaded = reset_peak()
        for index, data in enumerate(files):
            step("Encoding", index, len(files) + turns)
            encodings.append(_encode(engine, data, loaded))
        assert engine.encoder
        mmproj = engine.encoder.path
        for turn in range(turns):
            step("Encoding", len(files) + turn, len(files) + turns)
            if (encoding := _encode(engine, timed.read_bytes(), loaded)).tokens != TOKENS:
                raise LocalspecError(f"The benchmark needs an image of {TOKENS:,} tokens. Leave out the limits on one.")
            ours.append(encoding.seconds)
            if peer:
                theirs.append(_peer_seconds(peer, engine.info.path, mmproj, timed, engine.info.threads))
        return ImageResults(VERSION, mmproj.name, engine.info.device, encodings, ours, theirs)


def format_images(results: ImageResults) -> str:
    rows = [["Tokens", "Seconds", "Longest step, s", "Host MB", "KB a token"]]
    for each in results.sizes:
        times = f"{each.seconds:.3f}", f"{each.longest_step_seconds:.3f}"
        memory = f"{each.host_bytes / 1e6:,.0f}", f"{each.host_bytes / each.tokens / 1e3:,.0f}"
        rows.append([f"{each.tokens:,}", *times, *memory])
    lines = [f"{results.mmproj} on {results.device}", "", *table(rows, 0), ""]
    lines.append(f"{TOKENS:,} tokens take {statistics.median(results.seconds):.3f} s.")
    method = ["An image is noise that needs no scaling. Its time runs from pixels to embeddings on the host."]
    method.append(f"{TOKENS:,} tokens are the median of {len(results.seconds)}. Other sizes are timed once.")
    method.append("Memory is the rise of the process's peak since loading. It leaves out a card's.")
    if results.peer_seconds:
        ratios = [theirs / ours for ours, theirs in zip(results.seconds, results.peer_seconds, strict=True)]
        lines.append(
            f"llama.cpp takes {statistics.median(results.peer_seconds):.3f} s, so localspec is "
            f"{statistics.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})."
        )
        method.append("The two take turns, on as many threads. llama.cpp's time is the one that llama-mtmd-cli logs.")
    return "\n".join([*lines, "", *method_section(method)])


def _noise(height: int, width: int) -> bytes:
    pixels = np.random.default_rng(0).integers(256, size=(height * _TOKEN_SIZE, width * _TOKEN_SIZE, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _encode(engine: Engine, data: bytes, loaded_bytes: int) -> Encoding:
    [image] = engine.prepare(Request(Chat([{"role": "user", "content": [Image(data)]}]))).images
    assert engine.encoder
    engine.encoder.forget()
    times = [time.perf_counter(), *(time.perf_counter() for _ in engine.encoder.encoding(image))]
    grown = peak_resident_bytes() - loaded_bytes
    return Encoding(image.end - image.start, times[-1] - times[0], float(np.diff(times).max()), grown)


def _peer_seconds(commands: Path, model: Path, mmproj: Path, image: Path, threads: int) -> float:
    """It is ended once it has encoded the image, which the model would then take far longer to read."""
    if not (program := commands / "llama-mtmd-cli").is_file():
        raise LocalspecError(f"{commands} has no llama-mtmd-cli. Build that too.")
    files = ["-m", model, "--mmproj", mmproj, "--image", image]
    command = [program, *files, *f"-p Describe -n 1 -t {threads} -c {2 * TOKENS} --no-warmup -lv 4".split()]
    log = ""
    with subprocess.Popen(
        [str(each) for each in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=clean_environment(),
    ) as process:
        try:
            for line in process.stdout or ():
                if found := _PEER_TIME.search(line):
                    return int(found[1]) / 1000
                log += line
        finally:
            process.kill()
    raise LocalspecError(f"llama-mtmd-cli logged no time for the image: {cause_in(log)}")
