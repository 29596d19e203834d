import errno
import inspect
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from localspec.cli.options import engine_flags, engine_options, for_serving, option_group
from localspec.cli.output import write_json
from localspec.cli.reply_options import reply_options
from localspec.engine.requests import EngineOptions, Request, Sampling


def parse(build, arguments):
    built = []

    @option_group("group", build)
    def command(*, group):
        built.append(group)

    app = typer.Typer()
    app.command()(command)
    app(arguments, standalone_mode=False)
    return built[0]


def test_llama_cpp_spellings_reach_the_engine():
    arguments = "-c 512 -ctk q8_0 -ctv f32 -t 3 --draft lookup --device cpu --draft-max 5 --draft-len 2 -np 3"
    options = parse(engine_options, arguments.split())("m")
    assert options == EngineOptions(
        "m",
        device="cpu",
        draft="lookup",
        draft_max=5,
        draft_len=2,
        context=512,
        parallel=3,
        threads=3,
        cache_type_k="q8_0",
        cache_type_v="f32",
    )
    assert parse(engine_options, engine_flags(options))("m") == options
    assert parse(engine_options, [])("m") == EngineOptions("m", shrink_parallel=True)


@pytest.mark.parametrize(
    ("given", "served"), [([], (4, True)), (["-np", "1"], (1, False)), (["--parallel=8"], (8, False))]
)
def test_a_server_has_four_slots_as_memory_allows_unless_it_is_told(given, served):
    options = for_serving(parse(engine_options, given)("m"))
    assert (options.parallel, options.shrink_parallel) == served
    assert for_serving(parse(engine_options, engine_flags(options))("m")) == options


def test_every_engine_option_reaches_another_process():
    values = dict.fromkeys(inspect.signature(engine_options).parameters.keys() - {"no_mmproj"}, 7)
    flags = engine_flags(EngineOptions("m", **values))
    options = parse(engine_options, flags)("m")
    assert {name: int(Path(str(getattr(options, name))).name) for name in values} == values


def test_sampler_options_reach_the_request():
    arguments = (
        "-n 9 --temp 0.5 --top-k 7 --top-p 0.9 --min-p 0.1 --seed 4 --repeat-penalty 1.1 --repeat-last-n -1 "
        "--presence-penalty 0.2 --frequency-penalty 0.3 --logit-bias 5+1.5 --logit-bias 6-inf --logit-bias 5-1 "
        "--stop a --stop b --ignore-eos"
    )
    sampling = Sampling(0.5, 7, 0.9, 0.1, 1.1, 0.2, 0.3, -1, 4, {5: 0.5, 6: -math.inf})
    assert parse(reply_options, arguments.split()) == Request("", sampling, 9, ("a", "b"), ignore_eos=True)
    assert parse(reply_options, ["-n", "-1", "--seed", "-1"]) == Request("", Sampling(seed=-1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rn"], "rn"),
        (["run"], "MODEL"),
        (["run", "m", "hi", "--tmp", "1"], "--tmp"),
        (["run", "m", "hi", "--temp", "warm"], "--temp"),
        (["run", "m", "hi", "--logit-bias", "12"], "42-inf"),
        (["run", "m", "hi", "--logit-bias", "12+1e999"], "42-inf"),
        (["run", "m", "hi", "--raw", "--system", "Be brief."], "--raw"),
        (["run", "m", ""], "empty"),
        (["run", "m", "caf\udce9"], "UTF-8"),
        (["run", "missing.gguf", "hi"], "missing.gguf"),
        (["chat"], "terminal"),
        (["bench", "smollm2-135m", "--prompts", "missing.json"], "missing.json"),
        (["bench", "smollm2-135m", "--against", "nowhere"], "llama-server"),
    ],
)
def test_a_mistake_is_named_in_two_lines_at_most(cli, arguments, cause):
    assert cause in cli(*arguments).refusal()


@pytest.mark.parametrize(
    ("error", "cure"), [(MemoryError(), "smaller model"), (OSError(errno.ENOSPC, "No space left", "f"), "disk space")]
)
def test_a_lack_of_memory_or_disk_is_a_users_error(cli, monkeypatch, error, cure):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("localspec.hub.resolve.resolve_model", fail)
    assert cure in cli("pull", "m").refusal()


def test_version(cli):
    outcome = cli("--version")
    assert outcome.status == 0
    assert outcome.out.startswith("localspec ")


def light_output(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "textual", "tokenizers", "huggingface_hub", "torch", "pydantic", "filelock"}
    return set(result.stdout.split())


def test_help_imports_nothing_heavy():
    assert {"chat", "run", "bench", "pull", "convert"} <= light_output("-m", "localspec", "--help")


def test_completing_a_model_imports_nothing_heavy(tmp_path, monkeypatch):
    """Apart from typer's parsing of the line, which itself imports pydantic."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "localspec").mkdir()
    (tmp_path / "localspec/models.toml").write_text('models.mine.path = "mine.gguf"')
    assert light_output("-c", "from localspec.cli.completion import any_model; print(*any_model('mi'))") == {"mine"}


def test_json_stays_valid_with_infinite_numbers(capfd):
    write_json({"logprobs": (-math.inf, -1.0, math.nan)})
    assert json.loads(capfd.readouterr().out) == {"logprobs": [None, -1.0, None]}


@pytest.mark.parametrize(("line", "cause"), [('default =\xa0"a"', "no-break space"), ("default = “a”", "curly quotes")])
def test_a_pasted_look_alike_in_the_catalogue_is_named(cli, tmp_path, monkeypatch, line, cause):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "localspec").mkdir()
    (tmp_path / "localspec/models.toml").write_text(f"version = 1\n{line}\n")
    assert cause in cli("list").refusal()
