"""python -m fuzz [--seconds N] [--replay FILE] [TARGET ...], with tests/ on the path."""

import argparse
import random
import re
import resource
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from fuzz import TARGETS

OUTPUT = Path("build/fuzz")
MEMORY_BYTES = 3 << 30  # an input that asks for more meets a MemoryError, which is a finding


def fuzz(name, seconds, folder):
    """Ends the process. It goes on after a finding, and keeps one input for each place that raised."""
    import atheris

    with atheris.instrument_imports(include=["localspec"]):
        from fuzz.mutation import Mutator
        from fuzz.trial import opened, target_module

        mutator = Mutator(target_module(name))
    corpus, findings = OUTPUT / name / "corpus", OUTPUT / name / "findings"
    for each in (corpus, findings):
        each.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(mutator.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def try_input(data):
        try:
            attempt(data)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a Rust library's panic is no Exception
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "localspec/" in frame.filename]
            place = (ours or traceback.extract_tb(error.__traceback__))[-1]
            kept = findings / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if not kept.exists():
                kept.write_bytes(data)
                traceback.print_exc()

    def try_extreme(data):
        """libFuzzer keeps an input that ends the process, but it has not started yet."""
        (underway := findings / "crash").write_bytes(data)
        try_input(data)
        underway.unlink()

    def mutate(data, most, seed):
        changed = mutator.mutated(data, random.Random(seed))
        return changed if len(changed) <= most else data

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    flags = [f"-max_total_time={seconds}", "-max_len=65536", "-print_final_stats=1", f"-artifact_prefix={findings}/"]
    own = {"custom_mutator": mutate, "custom_crossover": lambda first, *_: first} if mutator.is_json else {}
    with opened(name, folder) as attempt:
        print("extremes:", len(list(map(try_extreme, mutator.extremes()))), flush=True)
        atheris.Setup([sys.argv[0], str(corpus), *flags], try_input, **own)
        atheris.Fuzz()


def supervise(name, seconds):
    """Tells whether nothing was found."""
    findings, log = OUTPUT / name / "findings", OUTPUT / name / "log"
    findings.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fuzz", name, f"--seconds={seconds}", f"--in-folder={folder}"]
        status = subprocess.run(command, stdout=output, stderr=output).returncode
    runs = re.findall(r"(?m)^(?:extremes|stat::number_of_executed_units): *(\d+)", log.read_text(errors="replace"))
    found = sorted(map(str, findings.iterdir()))
    print(f"{name}: {sum(map(int, runs)):,} inputs, {len(found)} findings", *found, sep="\n  ", flush=True)
    if status or found:
        print(f"  See {log}. Delete a finding once it is mended.")
    return not (status or found)


def main():
    parser = argparse.ArgumentParser("python -m fuzz")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="try one input on the first target")
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.targets or TARGETS
    if unknown := set(names) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    if options.in_folder:
        fuzz(names[0], options.seconds, options.in_folder)
    elif options.replay:
        from fuzz.trial import opened

        with tempfile.TemporaryDirectory() as folder, opened(names[0], Path(folder)) as attempt:
            print("taken" if attempt(options.replay.read_bytes()) else "refused")
    else:
        sys.exit(sum(not supervise(name, options.seconds) for name in names))


main()
