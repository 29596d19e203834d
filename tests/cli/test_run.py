import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

GREEDY = ("--temp", "0", "--ignore-eos", "-t", "1")


def reply(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_json_has_the_promised_fields_and_the_streamed_text(cli, tiny_llama):
    result = reply(cli("run", tiny_llama, "Hello", "-n", 12, *GREEDY, "--draft", "none", "--json"))
    assert set(result) == {"text", "prompt_ids", "ids", "logprobs", "finish_reason", "timings"}
    assert len(result["ids"]) == len(result["logprobs"]) == 12
    assert result["finish_reason"] == "length"
    assert result["timings"]["predicted_n"] == result["timings"]["rounds"] == 12

    streamed = cli("run", tiny_llama, "Hello", "-n", 12, *GREEDY, "-md", tiny_llama, "--draft-len", 3)
    assert streamed.out.removesuffix("\n") == result["text"].removesuffix("\n")
    (summary,) = streamed.err.splitlines()
    assert "tok/s" in summary
    assert "acceptance 100%" in summary


def test_raw_and_system_shape_the_prompt(cli, tiny_llama):
    chat = reply(cli("run", tiny_llama, "Hi", "--system", "Be brief.", "-n", 1, "--json"))
    written_out = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert reply(cli("run", tiny_llama, written_out, "--raw", "-n", 1, "--json"))["prompt_ids"] == chat["prompt_ids"]


def test_the_prompt_may_come_from_standard_input(cli, spawn, tiny_llama):
    process = spawn("run", tiny_llama, "-n", "1", "--json", stdin=subprocess.PIPE)
    out, _ = process.communicate("Café\nau lait".encode("utf-8-sig"))
    expected = reply(cli("run", tiny_llama, "Café\nau lait", "-n", 1, "--json"))
    assert json.loads(out)["prompt_ids"] == expected["prompt_ids"]


def test_a_prompt_beyond_the_context_is_refused(cli, tiny_llama):
    assert "context" in cli("run", tiny_llama, "9 " * 300, "-c", 256, "--json").refusal()


def test_only_a_terminal_is_spared_the_models_escapes(cli, spawn, tiny_llama):
    (escape,) = Tokenizer.from_file(str(tiny_llama.with_name("tokenizer.json"))).encode("\x1b").ids
    arguments = ("run", tiny_llama, "Hi", "-n", "3", *GREEDY, "--logit-bias", f"{escape}+100")
    assert cli(*arguments).out == "\x1b\x1b\x1b\n"

    ours, theirs = pty.openpty()
    assert spawn(*arguments, stdout=theirs).wait() == 0
    os.close(theirs)
    assert os.read(ours, 100) == b"\r\n"
    os.close(ours)


def test_a_closed_pipe_ends_it_quietly(spawn, tiny_llama):
    process = spawn("run", tiny_llama, "Hi", *GREEDY)
    process.stdout.close()
    assert process.wait() == 128 + signal.SIGPIPE
    assert process.stderr.read() == b""


def test_ctrl_c_ends_it_quietly(spawn, smollm_gguf):
    process = spawn("run", smollm_gguf("Q8_0"), "Hi", *GREEDY)  # thousands of tokens, so it cannot end first
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert (process.returncode, errors) == (128 + signal.SIGINT, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_standard_output_is_one_line(spawn, tiny_llama):
    with Path("/dev/full").open("wb") as full:
        process = spawn("run", tiny_llama, "Hi", "-n", "4", *GREEDY, stdout=full)
    assert process.wait() == 1
    (line,) = process.stderr.read().splitlines()
    assert b"disk space" in line
