"""python -m growth, with tests/ on the path. Prints a table."""

import os
import tempfile
import time
import tracemalloc

from growth.workloads import WORKLOADS, bench

QWEN_VOCABULARY = 248_320


def milliseconds(work):
    """Of processor time: the least of five runs."""
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(1000 * (time.process_time() - start))
    return min(times)


def megabytes(work):
    """The peak of Python's allocations."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder, bench(QWEN_VOCABULARY) as shared:
        os.environ["XDG_DATA_HOME"] = folder
        print("| Work | Usual size | ms | ms at ten times | MB | MB at ten times |\n|---|---|---|---|---|---|")
        for name, (size, workload) in WORKLOADS.items():
            works = workload(shared, size), workload(shared, 10 * size)
            figures = [f"{measure(work):.1f}" for measure in (milliseconds, megabytes) for work in works]
            print(f"| {' | '.join([name, f'{size:,}', *figures])} |", flush=True)


main()
