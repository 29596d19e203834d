import json
import math
import re
import tomllib
from pathlib import Path

import pytest
from support.tiny_models import make_gguf

from localspec.bench.footprint import seconds_to_first_token
from localspec.bench.peer_runner import SETTINGS


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps({"greeting": ["Hello world!", "Hello again."], "story": ["Once upon a time"]}))
    return path


def test_alone(cli, tmp_path, prompts):
    tiny_llama = make_gguf(tmp_path, "llama")  # in F32, since a quantized head is rounded more coarsely in a drafter
    drafters = ("-md", f"lookup,{tiny_llama}", "--draft-len", 3, "-r", 2)
    outcome = cli("bench", tiny_llama, "--prompts", prompts, "-n", 16, "-t", 1, "--seed", 1, *drafters, "--json")
    results = json.loads(outcome.out)
    assert results["against"] is None
    assert list(results["speeds"]["pass_ms"]) == ["1", "2", "4", "8", "16"]
    assert results["first_token_seconds"] > 0
    memory = results["memory"]
    assert memory["peak_resident_bytes"] > memory["file_bytes"] >= tiny_llama.stat().st_size
    assert [row["temperature"] for row in results["replies"]] == [0] * 4 + [0.7] * 4
    for plain, every, model, lookup in (results["replies"][:4], results["replies"][4:]):
        assert (plain["setting"], every["setting"], lookup["setting"]) == ("plain", "all drafters", "lookup alone")
        assert model["setting"].endswith(" alone")
        assert (plain["mean"]["tokens_per_round"], plain["mean"]["acceptance"]) == (1, None)
        speeds = [model["categories"][name]["tokens_per_second"] for name in ("greeting", "story")]
        assert model["mean"]["tokens_per_second"] == pytest.approx(math.sqrt(math.prod(speeds)))
    assert results["memory_gb_per_second"] > 0 and len(results["over_plain"]) == 6
    gain = model["categories"]["story"]["tokens_per_second"] / plain["categories"]["story"]["tokens_per_second"]
    assert results["over_plain"][-2]["categories"]["story"] == pytest.approx(gain)

    standings = {each["setting"]: each for each in results["ranking"]["standings"]}
    fixed = standings[model["setting"].replace(" alone", ", length 3")]  # the model drafts for itself
    assert (len(standings), fixed["acceptance"], len(fixed["by_position"])) == (6, 1, 3)
    (entry,) = tomllib.loads(results["models_toml"])["models"].values()
    assert len(entry["draft_only"]) == len(standings[results["ranking"]["winner"]]["drafters"])


def test_every_prompt_counts_and_the_report_holds_none_unless_asked(cli, tiny_llama, tmp_path):
    (prompts := tmp_path / "secret.txt").write_text("A secret\nOne more\n<script>\n")
    arguments = ("--prompts", prompts, "--quick", "-n", 4, "-r", 2, "-t", 1, "--draft-len", 2)
    outcome = cli("bench", tiny_llama, *arguments)
    assert "3 prompts" in outcome.out and "Speculation " in outcome.out and "draft_only = [" in outcome.out
    report = Path(outcome.err.rpartition("with plots: ")[2].strip()).read_text()
    assert "<svg" in report and not re.search("secret|<script|src=|href=", report)
    cli("bench", tiny_llama, *arguments, "--report", asked := tmp_path / "r.html", "--report-prompts")
    assert "A secret" in asked.read_text() and "<script" not in asked.read_text()


def test_lookup_cannot_copy_the_plain_reply_to_the_same_prompt(cli, tiny_llama, prompts):
    arguments = ("--prompts", prompts, "--quick", "-n", 24, "-t", 1, "--seed", 1, "-md", "lookup", "--draft-len", 7)
    results = json.loads(cli("bench", tiny_llama, *arguments, "--json").out)
    rounds = {each["setting"]: each["tokens_per_round"] for each in results["ranking"]["standings"]}
    assert rounds["lookup, length 7"] < 1.5


@pytest.mark.parametrize("flag", ["-n", "--depth"])
def test_a_context_too_small_is_refused(cli, tiny_llama, flag):
    outcome = cli("bench", tiny_llama, "-c", 1024, flag, 1000, "-t", 1)
    assert (outcome.status, outcome.out) == (1, "")
    assert "Raise -c" in outcome.err.splitlines()[-1]


def test_the_timed_start_imports_nothing_from_the_working_folder(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "gguf.py").write_text("raise SystemExit('a script of the user')")
    monkeypatch.chdir(tmp_path)
    assert seconds_to_first_token(str(tiny_llama), ["--threads=1"]) > 0


def test_against_llama_cpp(cli, tiny_llama, llama_cpp, prompts, monkeypatch):
    monkeypatch.setitem(SETTINGS, "unknown", type(SETTINGS["ngram-mod"])("--spec-type unknown", in_quick_run=True))
    arguments = ("--prompts", prompts, "--quick", "-n", 8, "-t", 1, "--seed", 1, "-md", tiny_llama)
    outcome = cli("bench", tiny_llama, "--against", llama_cpp.parent, "--depth", 300, *arguments)
    assert outcome.status == 0, outcome.err
    for expected in ("Against llama.cpp b", "speed ratio", "llama.cpp, plain", "T=0.7: all drafters over"):
        assert expected in outcome.out
    assert "A pass of 8 rows takes localspec" in outcome.out
    assert [line[-1] for line in outcome.out.splitlines() if "after 300 tokens" in line] == ["x", "x"]
    assert [line.partition(":")[0] for line in outcome.out.splitlines() if "Skipped" in line] == ["Skipped unknown"]


def test_images_are_timed_beside_llama_cpp(cli, seeing, llama_cpp):
    arguments = ("bench", seeing.path, "--images", "--mmproj", seeing.mmproj, "--quick", "-t", 1)
    outcome = cli(*arguments, "--against", llama_cpp.parent)
    assert re.search(r"1,024 tokens take \d.*\nllama.cpp takes \d.*x as fast", outcome.out), outcome.err
    results = json.loads(cli(*arguments, "--json").out)
    assert [each["tokens"] for each in results["sizes"]] == [256, 512] and not results["peer_seconds"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--images", "No vision tower was found"), ("--images -n 5", "no prompt"), ("--mmproj a.gguf", "with --images")],
)
def test_the_benchmark_of_images_refuses_what_it_cannot_use(cli, seeing, arguments, cause):
    assert cause in cli("bench", seeing.path, "-t", 1, *arguments.split()).err
