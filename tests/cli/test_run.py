import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from server.scripted import say
from server.scripted_engine import ScriptedEngine
from server.synthetic import TEMPLATE, make_synthetic_model
from support.vision_models import PAD, picture
from tokenizers import Tokenizer

from localspec.cli import piped
from localspec.engine import engine

GREEDY = ("--temp", "0", "--ignore-eos", "-t", "1")


def reply(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_json_has_the_promised_fields_and_the_streamed_text(cli, tiny_llama):
    result = reply(cli("run", tiny_llama, "Hello", "-n", 12, *GREEDY, "--draft", "none", "--json"))
    assert set(result) == {"text", "reasoning_content", "prompt_ids", "ids", "logprobs", "finish_reason", "timings"}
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


@pytest.fixture
def fed(cli, tiny_llama, monkeypatch):
    """Runs with a descriptor as standard input."""
    monkeypatch.setattr(piped, "PATIENCE_SECONDS", 0)

    def call(descriptor, *arguments):
        with monkeypatch.context() as patch, open(descriptor, closefd=False) as stream:
            patch.setattr(sys, "stdin", stream)
            return cli("run", tiny_llama, *arguments, "-n", 1, "-t", 1, "--json")

    return call


@pytest.fixture
def ids_of(cli, tiny_llama):
    return lambda *arguments: reply(cli("run", tiny_llama, *arguments, "-n", 1, "-t", 1, "--json"))["prompt_ids"]


@pytest.mark.parametrize(
    ("content", "arguments", "prompt"),
    [
        ("\ufeff  Café\r\n", ["Sum up"], ["  Café\n\nSum up"]),
        ("notes", ["-", "Sum up"], ["notes\n\nSum up"]),
        ("notes\n", ["Sum up", "--raw"], ["notes\nSum up", "--raw"]),
        ("notes", [""], ["notes"]),
        ("\n", ["Sum up"], ["Sum up"]),
    ],
)
def test_standard_input_goes_before_the_prompt(fed, ids_of, tmp_path, content, arguments, prompt):
    (tmp_path / "notes").write_bytes(content.encode())
    with (tmp_path / "notes").open() as file:
        assert reply(fed(file.fileno(), *arguments))["prompt_ids"] == ids_of(*prompt)


@pytest.mark.parametrize(
    ("script", "dash"), [("sleep 1; echo no; sleep 0.1; echo tes", []), ("(sleep 1; echo no; echo tes) 3>&1", ["-"])]
)
def test_a_slow_producer_is_waited_for_past_any_patience(fed, ids_of, monkeypatch, script, dash):
    monkeypatch.setattr(piped, "_QUIET_SECONDS", 0.01)
    if dash:  # as behind ssh
        monkeypatch.setattr(piped, "_has_producer", lambda _: False)
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as producer:
        outcome = fed(producer.stdout.fileno(), "Sum up", *dash)
    assert reply(outcome)["prompt_ids"] == ids_of("no\ntes\n\nSum up")
    assert outcome.err.count("Waiting for standard input") == 1


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal", "sleep 600", "tail -f /dev/null"])
def test_an_input_that_nobody_writes_to_is_left_out(fed, ids_of, kind):
    if " " in kind:
        with subprocess.Popen(kind.split(), stdout=subprocess.PIPE) as holder:
            outcome = fed(holder.stdout.fileno(), "Hi")
            holder.kill()
    else:
        pair = {"pipe": os.pipe, "terminal": pty.openpty, "socket": lambda: [s.detach() for s in socket.socketpair()]}
        ends = pair[kind]()
        outcome = fed(ends[kind == "terminal"], "Hi")
        for end in ends:
            os.close(end)
    assert reply(outcome)["prompt_ids"] == ids_of("Hi")
    assert ("add - after the prompt" in outcome.err) == (kind != "terminal")


@pytest.mark.parametrize("during", ["__init__", "generate"])
def test_input_from_an_unseen_writer_counts_during_the_load_and_is_an_error_later(fed, ids_of, monkeypatch, during):
    expected, (reading, writing), real = ids_of("notes\n\nHi"), os.pipe(), getattr(engine.Engine, during)

    def write_first(*arguments):
        os.write(writing, b"notes")
        os.close(writing)
        return real(*arguments)

    monkeypatch.setattr(engine.Engine, during, write_first)
    outcome = fed(reading, "Hi")
    os.close(reading)
    if during == "generate":
        assert outcome.status == 1 and "came too late" in outcome.err
    else:
        assert reply(outcome)["prompt_ids"] == expected


def test_input_that_is_endless_or_not_text_and_a_prompt_without_quotes_are_refused(fed, tmp_path):
    (tmp_path / "notes").write_text("notes", "utf-16")
    with Path("/dev/zero").open() as endless, (tmp_path / "notes").open() as wide:
        assert "16 MiB" in fed(endless.fileno(), "Hi").refusal()
        assert "UTF-8" in fed(wide.fileno(), "Hi").refusal()
        assert "quotes" in fed(wide.fileno(), "Hi", "there").refusal()


@pytest.fixture(scope="module")
def thinkers(smollm_gguf, tmp_path_factory):
    """By who opens the thinking."""
    folder = tmp_path_factory.mktemp("thinkers")
    templates = {"template": TEMPLATE, "model": "{# </think> #}{{ messages[0].content }}<|im_start|>assistant\n"}
    return {
        who: make_synthetic_model(smollm_gguf("Q8_0"), folder / f"{who}.gguf", text) for who, text in templates.items()
    }


@pytest.mark.parametrize(
    ("opener", "said", "options", "thinking", "answer"),
    [
        ("template", "Let me\x1b[2J see.\n</think>\n\nFour.", [], "Let me\x1b[2J see.", "Four."),
        ("model", "<think>\nLet me see.\n</think>\n\nFour.", [], "Let me see.", "Four."),
        ("model", "Four, <think> aside.", [], "", "Four, <think> aside."),
        ("template", "Let me see.</think>Four.", ["-n", 2], "Let me", ""),
        ("template", "Four, or five.</think>Four, surely.", ["--stop", ","], "Four, or five.", "Four"),
        ("model", "<think>a</think>\nb", ["--raw"], "", "<think>a</think>\nb"),
    ],
)
def test_thinking_is_kept_apart_from_the_answer(cli, thinkers, monkeypatch, opener, said, options, thinking, answer):
    monkeypatch.setattr(engine, "Engine", ScriptedEngine)
    arguments = ("run", thinkers[opener], say(said), "-c", 512, "-t", 1, *options)
    whole = cli(*arguments, "--json")
    assert (reply(whole)["reasoning_content"], reply(whole)["text"]) == (thinking, answer)
    streamed = cli(*arguments)
    assert streamed.out == answer + "\n"
    *thoughts, summary = streamed.err.splitlines()
    assert "".join(thoughts) == thinking.replace("\x1b", "") and len(whole.err.splitlines()) == 1
    assert ("before any answer" in summary) == (not answer)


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


def test_images_come_from_files_and_pipes(cli, spawn, seeing, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for seed, name in enumerate(("a b.png", "c.png")):
        (tmp_path / name).write_bytes(picture(seed=seed))
    command = ("run", seeing.path, "What?", "--mmproj", seeing.mmproj, "-n", "2", "--json", *GREEDY)
    both = reply(cli(*command, "--image", "~/a b.png", "--image", tmp_path / "c.png"))
    swapped = reply(cli(*command, "--image", "~/c.png", "--image", f"file://{tmp_path}/a%20b.png"))
    assert both["prompt_ids"].count(PAD) == 160 and both["logprobs"] != swapped["logprobs"]
    for name in ("-", "/dev/stdin"):
        process = spawn(*command, "--image", name, "--image", "~/c.png", stdin=subprocess.PIPE)
        assert json.loads(process.communicate(picture())[0])["logprobs"] == both["logprobs"]


def test_the_tower_beside_a_model_is_read_only_for_an_image(cli, seeing, tmp_path):
    model, image = shutil.copy(seeing.path, tmp_path), tmp_path / "a.png"
    image.write_bytes(picture())
    outcome = cli("run", model, "What?", "--image", image)
    assert outcome.status == 1 and "--mmproj FILE" in outcome.err and not outcome.out
    tower = Path(shutil.copy(seeing.mmproj, tmp_path))
    assert PAD in reply(cli("run", model, "What?", "--image", image, "-n", 1, "--json"))["prompt_ids"]
    os.truncate(tower, tower.stat().st_size // 2)
    assert "Warning" not in cli("run", model, "What?", "-n", 1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Hi --image absent.png", "absent.png: No such file"),
        ("Hi --image .", "Is a directory"),
        ("Hi --image cut.png", "cut.png cannot be read. It is damaged"),
        ("Hi --image huge.png", "over 64 MiB"),
        ("Hi --image /dev/zero", "no PNG, JPEG, WebP or GIF"),
        ("Hi --image empty.png", "It is empty"),
        ("Hi --image a.png --raw", "--raw turns off"),
        ("Hi --image a.png --no-mmproj", "--no-mmproj leaves out"),
        ("--image -", "one image or the prompt"),
        ("Hi --image - --image /dev/stdin", "one image or the prompt"),
        pytest.param("Hi" + " --image a.png" * 501, "the most is 500", id="many"),
    ],
)
def test_a_bad_image_is_refused_before_the_model_is_opened(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, data in {"a": picture(), "cut": picture()[:-900], "huge": picture(), "empty": b""}.items():
        Path(f"{name}.png").write_bytes(data)
    os.truncate("huge.png", 1 << 36)
    outcome = cli("run", "absent.gguf", *arguments.split())
    assert outcome.status == 1 and message in outcome.err


def test_an_image_piped_as_text_names_the_option(spawn):
    process = spawn("run", "absent.gguf", "What?", "-", stdin=subprocess.PIPE)
    assert b"add --image -" in process.communicate(picture())[1]
