import json
import os
import re
import subprocess

import pytest
from support.gguf_edit import edited
from support.real_models import SAMPLE_TEXT
from support.tiny_models import make_gguf

from localspec.gguf.reader import open_gguf


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(SAMPLE_TEXT)
    return path


def measured(cli, *arguments):
    outcome = cli("perplexity", *arguments, "-t", 1, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def llama_perplexity(llama_cpp, *arguments):
    """The running figures at its last chunk. Its logger often exits before it has printed the summary of those."""
    command = [llama_cpp / "llama-perplexity", "-t", "1", *map(str, arguments)]
    for _ in range(20):
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        if "--kl-divergence" not in arguments:
            return None
        chunks = re.search(r"computing over (\d+) chunks", done.stderr)
        if chunks and (row := re.search(rf"(?m)^ *{chunks[1]} .*%.*%$", done.stdout)):
            figures = [tuple(map(float, pair)) for pair in re.findall(r"([\d.]+) ± +([\d.]+)", row[0])]
            return {"Mean PPL(Q)": figures[0], "Mean KLD": figures[2], "Same top p": figures[4]}
    pytest.fail("llama-perplexity never printed its last chunk")


@pytest.mark.parametrize("family", ["llama", "qwen35", pytest.param("smollm2", marks=pytest.mark.full)])
def test_it_agrees_with_llama_perplexity(cli, llama_cpp, text, tmp_path, family, smollm_gguf):
    """Both files hold floats, so that neither program adds a rounding of its own."""
    base = smollm_gguf("F32") if family == "smollm2" else make_gguf(tmp_path, family)
    if family == "llama":
        base = edited(base, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True})
    rounded, model, logits = (tmp_path / name for name in ("q4.gguf", "model.gguf", "logits"))
    for files in ([base, rounded, "Q4_0"], [rounded, model, "F32"]):
        subprocess.run([llama_cpp / "llama-quantize", "--allow-requantize", *files], capture_output=True, check=True)
    llama_perplexity(llama_cpp, "-m", base, "-f", text, "-c", 64, "--kl-divergence-base", logits)
    theirs = llama_perplexity(llama_cpp, "-m", model, "-c", 64, "--kl-divergence-base", logits, "--kl-divergence")

    ours = measured(cli, model, text, "-c", 64, "--against", base)
    assert ours["tokens"] == 31 * ours["chunks"] > 90
    pairs = {"Mean PPL(Q)": ours["perplexity"], "Mean KLD": ours["against"]["kl_divergence"]}
    pairs["Same top p"] = {name: 100 * value for name, value in ours["against"]["same_top_token"].items()}
    for name, figure in pairs.items():
        value, error = theirs[name]
        assert figure["value"] == pytest.approx(value, abs=error / 2), name
        assert figure["error"] == pytest.approx(error, rel=0.1), name
    assert measured(cli, model, text, "-c", 64)["perplexity"] == ours["perplexity"]
    assert measured(cli, base, text, "-c", 64)["perplexity"] == ours["against"]["base"]["perplexity"]


def test_the_base_keeps_f16_so_a_model_can_be_its_own(cli, tiny_llama, text):
    def divergence(*flags):
        return measured(cli, tiny_llama, text, "-c", 64, "--against", tiny_llama, *flags)["against"]["kl_divergence"]

    assert divergence() == {"value": 0, "error": 0}
    assert divergence("-ctk", "q4_0")["value"] > 5 * divergence("-ctk", "q8_0")["value"] > 0
    shown = cli("perplexity", "-m", tiny_llama, "-f", text, "-c", 64, "--chunks", 2, "--against", tiny_llama).out
    assert "Same top token          100.00% ± 0.00%" in shown and "62 tokens scored, in 2 chunks of 64" in shown


def test_an_added_eos_does_not_open_the_chunks(cli, tiny_llama, text, tmp_path):
    def perplexity(adds_eos):
        keys = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": adds_eos}
        model = edited(tiny_llama, tmp_path / f"{adds_eos}.gguf", keys)
        return measured(cli, model, text, "-c", 16, "--chunks", 2)["perplexity"]

    assert perplexity(True) == perplexity(False)


@pytest.mark.parametrize("cards", [("hip:0,1", "--split", "tensor"), ("hip:0,1", "--split", "layer")])
def test_cards_agree_with_the_cpu(cli, emulator, tiny_llama, text, cards):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    arguments = (tiny_llama, text, "-c", 48, "--chunks", 1)
    on_cards, on_cpu = (measured(cli, *arguments, "--device", *each) for each in (cards, ["cpu"]))
    assert on_cards["device"].startswith("hip:0")
    assert on_cards["perplexity"]["value"] == pytest.approx(on_cpu["perplexity"]["value"], rel=0.02)


def test_int8_prefill_is_compared_with_f16(cli, emulator, tmp_path, text, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_PREFILL", "int8")
    model = make_gguf(tmp_path, "llama", "Q4_0")
    found = measured(cli, model, text, "-c", 48, "--chunks", 1, "--against", model, "--device", "hip:0")
    assert found["device"].endswith("int8 prefill") and "int8" not in found["against"]["base"]["device"]
    assert 0 < found["against"]["kl_divergence"]["value"] < 0.01
    assert os.environ["LOCALSPEC_PREFILL"] == "int8"
    assert "is for a graphics card" in cli("perplexity", model, text, "-c", 48, "--device", "cpu").refusal()


def test_refusals_come_before_any_scoring(cli, tiny_llama, text, tmp_path):
    tokens = list(open_gguf(tiny_llama).metadata.strings("tokenizer.ggml.tokens"))
    tokens[100:102] = tokens[101], tokens[100]
    other = edited(tiny_llama, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens})
    for arguments, cause in [
        ((text, "-c", 2000), "a chunk takes 2,000"),
        ((text, "-c", 4), "at least 8 tokens"),
        ((text, "-c", 64, "--against", other), "vocabularies differ"),
        ((text, "-c", 64, "--against", tiny_llama, "-ctk", "q3"), "q3"),
        ((tiny_llama,), "tiny|llama"),
        ((), "needs one text file"),
        ((text, "--draft", "lookup"), "--draft"),
    ]:
        assert re.search(cause, cli("perplexity", tiny_llama, *arguments).refusal())
