"""The scripts behind the figures in docs/performance.md, at sizes that measure nothing."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny_models import make_gguf

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("scripts"), "llama", "F32", max_position_embeddings=4096)


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, ROOT / "scripts" / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_drafting_technique_gets_a_gain(model):
    output = output_of("simulate-drafting", model, model, ROOT / "docs/fresh-prompts.json", "-n8", "--seeds=1")
    assert len(re.findall(r"tok/s, [+-][\d.]+%", output)) == 3


def test_a_useless_drafter_is_compared_with_no_drafts(model, tmp_path):
    output_of("spoil-drafter", model, useless := tmp_path / "useless.gguf")
    output = output_of("compare-steps", model, "-md", useless, "--clients=8", "-n4", "--repeats=1")
    assert re.fullmatch(r"Clients: 8, [\d.]+ tok/s, [\d.]+x no drafts\n", output)


def test_the_disk_gets_an_interval_for_prefill_and_for_decoding(model):
    output = output_of("compare-disk", model, "--pairs=2")
    assert re.findall(r"(\w+) with the disk: [\d.]+x \([\d.]+ to [\d.]+\)", output) == ["Prefill", "Decoding"]
