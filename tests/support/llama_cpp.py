"""llama.cpp as an outside oracle."""

import os
from pathlib import Path

import pytest

from localspec.bench.llama_server import running_server

DEFAULT_FOLDER = Path.home() / ".cache/localspec-dev/llama.cpp"


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's commands."""
    commands = Path(os.environ.get("LOCALSPEC_LLAMA_CPP", DEFAULT_FOLDER)) / "bin"
    if not (commands / "llama-server").exists():
        pytest.skip(f"llama.cpp is not installed: run scripts/get-llama-cpp {commands.parent}")
    return commands


def next_token_logprobs(llama_cpp, model, prompts, count=20):
    """For each prompt of token ids: the log-probabilities of the likeliest next tokens, by id."""
    options = "-t 1 -c 512 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup"
    with running_server(llama_cpp / "llama-server", ["-m", str(model), *options.split()]) as server:
        # The bias makes the sampled token a whole character, without which the server reports nothing.
        settings = {"n_predict": 1, "n_probs": count, "temperature": 0, "logit_bias": [["a", 1000]]}
        answers = [server.ask("/completion", {"prompt": prompt, **settings}) for prompt in prompts]
    best = [answer["completion_probabilities"][0]["top_logprobs"] for answer in answers]
    return [{entry["id"]: entry["logprob"] for entry in entries} for entries in best]
