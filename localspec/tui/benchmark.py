"""python -m localspec.tui.benchmark [CASE...]"""

import itertools
import statistics
import sys

from localspec.bench import chat


def main(cases: list[str]) -> int:
    if unknown := set(cases) - set(chat.CASES):
        raise SystemExit(f"There is no case {unknown.pop()}. There are: {', '.join(chat.CASES)}.")
    print(f"{chat.TURNS} turns, {chat.TOKENS_A_SECOND} tok/s; milliseconds")
    print(f"{'':32}{'count':>7}{'median':>8}{'worst':>7}{'limit':>7}")
    missed = [] if cases else [_report("localspec --help", chat.time_help(), chat.HELP_LIMIT_MS)]
    for (columns, lines), case in itertools.product(((80, 24), (160, 50)), cases or chat.CASES):
        found, title = chat.time_chat(case, columns, lines, 5), f"{columns}x{lines} {case}"
        if lags := found.pop("text's lag", None):
            missed.append(_report(f"{title}: text's lag", lags, chat.LAG_LIMIT_MS))
        found["any key"] = [*itertools.chain(*found.values())]
        missed += [_report(f"{title}: {name}", times, chat.KEY_LIMIT_MS) for name, times in found.items()]
    return int(any(missed))


def _report(name: str, times: list[float], limit: int) -> bool:
    """Whether the limit was missed."""
    over = max(times) > limit
    print(f"{name:32}{len(times):7}{statistics.median(times):8.0f}{max(times):7.0f}{limit:7}{'  over' * over}")
    return over


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
