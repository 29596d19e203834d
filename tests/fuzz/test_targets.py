"""A few seeded inputs for each target, so that the targets keep up with the code."""

import os
import random
from pathlib import Path

import pytest

from fuzz import TARGETS
from fuzz.mutation import Mutator
from fuzz.trial import opened, target_module

INPUTS = int(os.environ.get("LOCALSPEC_FUZZ_INPUTS", 30))  # `make sanitize` asks for more


@pytest.mark.parametrize("name", [name for name in TARGETS if not name.endswith("models")])
def test_seeds_are_taken_and_their_mutations_are_taken_or_refused(name, tmp_path):
    mutator, rng = Mutator(target_module(name)), random.Random(0)
    with opened(name, tmp_path) as attempt:
        assert all(map(attempt, mutator.seeds))
        for _ in range(INPUTS):
            attempt(mutator.mutated(rng.choice(mutator.seeds), rng))


@pytest.mark.parametrize("name", ["models", "towers", pytest.param("gpu_models", marks=pytest.mark.full)])
def test_models_of_odd_shapes_run_or_are_refused(name, tmp_path):
    """Any bytes are a model, so new ones go further than changed ones."""
    rng = random.Random(0)
    with opened(name, tmp_path) as attempt:
        assert attempt(b"")
        assert sum(attempt(rng.randbytes(400)) for _ in range(INPUTS)) > INPUTS // 5


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("found").iterdir()), ids=lambda path: path.name)
def test_a_mended_finding_is_taken_or_refused(path, tmp_path):
    """Each file is named for its target, which raises if the fault is back."""
    with opened(path.name.partition("-")[0], tmp_path) as attempt:
        assert attempt(path.read_bytes()) == path.name.startswith("notations")
