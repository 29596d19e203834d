"""Runs the trained files under llama-server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from localspec.bench.llama_server import running_server

# Full-precision caches and plain attention, so that a difference from the modules is not a matter of rounding.
_OPTIONS = "-t 1 -c 1024 -np 1 -ngl 0 -fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --cache-ram 0 --no-warmup"
_GREEDY = {"temperature": 0, "cache_prompt": False, "return_tokens": True}


@contextmanager
def greedy_completions(llama_cpp: Path, model: Path, *options: str) -> Iterator[Callable[..., dict]]:
    """Yields a function from the fields of a /completion request to its answer."""
    with running_server(llama_cpp / "llama-server", ["-m", str(model), *_OPTIONS.split(), *options]) as server:
        yield lambda **fields: server.ask("/completion", _GREEDY | fields)


def llama_cpp_acceptance(
    llama_cpp: Path,
    target: Path,
    spec_type: str,
    draft_path: Path | None,
    length: int,
    prompts: list[list[int]],
    n_predict: int,
) -> tuple[int, int, list[list[int]]]:
    """(accepted, drafted, each prompt's reply) at temperature 0, with `length` drafts a round."""
    options = ["--spec-type", spec_type, "--spec-draft-n-max", str(length), "--spec-draft-p-min", "0"]
    if draft_path is not None:
        options += ["--spec-draft-model", str(draft_path)]
    with greedy_completions(llama_cpp, target, *options) as complete:
        answers = [complete(prompt=prompt, n_predict=n_predict) for prompt in prompts]
    return (
        sum(answer["timings"]["draft_n_accepted"] for answer in answers),
        sum(answer["timings"]["draft_n"] for answer in answers),
        [answer["tokens"] for answer in answers],
    )
