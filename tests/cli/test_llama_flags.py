import json
import math
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer

from localspec.cli.llama_flags import FLAGS, flags_by_name
from localspec.cli.main import app
from localspec.cli.options import engine_flags
from localspec.cli.reply_options import reply_flags
from localspec.cli.server_options import server_flags
from localspec.engine.requests import Chat, Sampling

OPTIONS = [each for each in typer.main.get_command(app).commands["serve"].params if each.name != "model"]
OWN = {name: not each.is_flag for each in OPTIONS for name in each.opts}


@pytest.fixture
def served(cli, monkeypatch):
    """What `serve` would start with."""
    started = []
    monkeypatch.setattr("localspec.server.lifetime.serve", lambda *given: started.append(given[:2]))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def parse(line):
        outcome = cli("serve", *(shlex.split(line) if isinstance(line, str) else line))
        assert outcome.status == 0, outcome.err
        parse.notes = outcome.err
        return started.pop()

    return parse


def test_every_flag_of_llama_server_has_a_row_with_as_many_values(llama_cpp):
    text = subprocess.run([llama_cpp / "llama-server", "--help"], capture_output=True, text=True).stdout
    usages = re.findall(r"(?m)^((?:--?\w[\w.-]*,\s+)*--?\w[\w.-]*)( \S)?", text)
    ours = {name: bool(flag.values) for name, flag in flags_by_name().items()} | OWN | {"-h": False, "--help": False}
    assert len(usages) > 200
    for names, value in usages:
        for name in set(re.split(r",\s+", names)) - {"-r"}:  # the chat's --resume
            # A description that follows a long flag after one space looks like a value, so only the converse holds.
            assert name in ours and ours[name] <= bool(value), name
            assert ours[name] or not re.fullmatch(r" [A-Z<{\[]", value), name


def test_no_flag_has_two_rows():
    names = [word for usages in FLAGS for word in usages.replace(",", "").split() if word.startswith("-")]
    assert len(names) == len(set(names))


def test_the_manual_names_only_flags_that_exist():
    page = (Path(__file__).parents[2] / "docs/switching.md").read_text()
    tables = page[page.index("## llama-server's flags") : page.index("## ollama")]
    named = set(re.findall(r"[` ](--?[a-z][\w-]*\w)[` ]", tables))
    assert len(named) > 50 and named <= {*flags_by_name(), *OWN}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a.gguf -c 0 -t -1 -np -1", {"model": "a.gguf", "context": None, "threads": None, "shrink_parallel": True}),
        ("-hf o/r:Q4_K_M", {"model": "hf.co/o/r:Q4_K_M"}),
        ("--hf-repo o/r --hf-file d/a.gguf", {"model": "hf.co/o/r:d/a.gguf"}),
        ("-mu https://hf.co/o/r/resolve/main/a.gguf", {"model": "https://hf.co/o/r/resolve/main/a.gguf"}),
        ("-fa m --ctx_size=64 -t2", {"model": "m", "context": 64, "threads": 2}),
        ("-fa off m -ngl -1", {"model": "m", "gpu_layers": None, "device": "auto"}),
        ("-ngl 0 -dev ROCm0", {"device": "cpu"}),
        ("-cmoe --moe-cache-mib 900", {"n_cpu_moe": 9999, "expert_vram": 900}),
        ("--n-cpu-moe 0 --expert-vram 0", {"n_cpu_moe": None, "expert_vram": 0}),
        ("-ncmoe 12", {"n_cpu_moe": 12, "expert_vram": None}),
        ("--n_gpu_layers 20", {"gpu_layers": 20}),
        ("--device ROCm1,ROCm0 -sm row", {"device": "hip:1,0", "split": "tensor"}),
        ("-dev ROCm0,ROCm1,CUDA0", {"device": "hip:0,1,cuda:0"}),
        ("--device hip:0,1 --split-mode layer -ts 3,1", {"device": "hip:0,1", "split": "layer", "tensor_split": "3,1"}),
        ("-sm none -mg 0", {"device": "hip:0", "split": None}),
        ("-dev CUDA1,CUDA0 -sm none -devd none", {"device": "cuda:1", "device_draft": "cpu"}),
        ("-md lookup,a.gguf", {"draft": "lookup,a.gguf"}),
        ("--spec-type draft-mtp,ngram-mod --spec-draft-n-max 3", {"draft": "mtp,lookup", "draft_max": 3}),
        ("--spec-type draft-mtp -md mtp.gguf", {"draft": "mtp.gguf"}),
        ("--spec-type draft-mtp --spec-type draft-dflash -hfd o/r", {"draft": "mtp,hf.co/o/r"}),
        ("--spec-type none --spec-draft-n-max 3", {"draft": "none", "draft_max": None}),
        ("--chat-template-file t.jinja", {"chat_template_file": str(Path("t.jinja").absolute())}),
        ("-mm a.gguf --mmproj-auto --image-min-tokens 1024", {"mmproj": "a.gguf", "image_min_tokens": 1024}),
        ("-mmu https://hf.co/o/r/blob/main/a.gguf", {"mmproj": "https://hf.co/o/r/blob/main/a.gguf"}),
        ("--no-mmproj-auto --image_max_tokens -1", {"mmproj": "none", "image_max_tokens": None}),
        ("--no-mmproj-offload -mmdev Vulkan0", {"mmproj_choice": "auto"}),
        ("-- -m", {"model": "-m"}),
    ],
)
def test_flags_become_loading_options(served, line, expected):
    options, _ = served(line)
    assert {name: getattr(options, name) for name in expected} == expected


def test_flags_become_the_defaults_of_requests_and_survive_a_service_s_unit(served):
    options, settings = served(
        "m --temperature 0.6 --top_k 20 -s -1 -l 7-inf -l 8+1e-7 --predict 99 --reverse-prompt=-m --ignore-eos "
        """--reasoning-budget 0 --chat-template-kwargs '{"a": "50% $x", "enable_thinking": true}' -rea off """
        "--reasoning-preserve --reasoning-effort LOW -a one,two --sleep-idle-seconds 60 --cors-origins http://a.test"
    )
    defaults, variables = options.defaults, {"a": "50% $x", "enable_thinking": False, "preserve_thinking": True}
    assert defaults.sampling == Sampling(0.6, 20, seed=-1, logit_bias={7: -math.inf, 8: 1e-7})
    assert (defaults.max_tokens, defaults.stop, defaults.ignore_eos) == (99, ("-m",), True)
    assert defaults.prompt == Chat((), effort="low", thinking_budget=0, variables=variables)
    assert (settings.aliases, settings.idle_unload, settings.allowed_origins) == (
        ("one", "two"),
        60,
        ("http://a.test",),
    )
    assert served([*server_flags(settings), *engine_flags(options), *reply_flags(defaults), "m"]) == (options, settings)


@pytest.mark.parametrize("line", ["m --no-mmproj", "m -mm a.gguf --image-min-tokens 9 --image-max-tokens 99"])
def test_the_flags_for_images_survive_a_service_s_unit(served, line):
    options, _ = served(line)
    assert options != served("m")[0] and served([*engine_flags(options), "m"])[0] == options


@pytest.mark.parametrize("command", ["perplexity", "bench-server", "show"])
def test_a_command_without_images_takes_only_the_flag_that_leaves_them_out(cli, command):
    for flag in ("-mm", "--mmproj", "--image-min-tokens", "--image-max-tokens"):
        assert f"{flag} is not an option of this command" in cli(command, "m", flag, "1").refusal()
    assert cli(command, "--no-mmproj", "--help").status == 0


def test_flags_that_change_nothing_are_named_once(served):
    inert = "--jinja -b 2048 -ub 512 --no-mmap --metrics --no-webui --dry-multiplier 0.0 --samplers"
    with_them = served(f"m {inert} 'penalties;dry;top_k;top_p;min_p;temperature'")
    assert re.findall(r"-[\w-]+", served.notes) == [word for word in inert.split() if word.startswith("-")]
    assert with_them == served("m") and served.notes == ""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-hf", "-hf needs a value"),
        ("-m --jinja", "-m needs a value"),
        ("--jinja=no", "--jinja takes no value"),
        ("-ngll 9", "No such option: -ngll. Did you mean -ngl?"),
        ("-m a.gguf -hf o/r", "-m and -hf each name the model"),
        ("-hff a.gguf", "needs the repository"),
        ("--draft lookup -md a.gguf", "takes the place of -md"),
        ("--spec-type draft-dflash", "needs the drafter's file"),
        ("--mirostat 2", "--mirostat 2 is not supported. The samplers here are --temp"),
        ("--samplers 'temperature;top_k'", "The order is"),
        ("-hft hf_secret", "-hft is not supported. Set HF_TOKEN."),
        ("--embeddings", "--embeddings is not supported. Give --embedding-model"),
        ("--cors-origins '*'", "--allow-origin"),
        ("--chat-template-kwargs {enable_thinking:false}", "put it in single quotes"),
        ("--chat-template-kwargs []", "must be a JSON object"),
        ("--reasoning-effort most", "one of none, minimal"),
        ("-mm a.gguf --no-mmproj", "one or the other"),
        ("--mmproj=", "Name a file"),
        ("--media-path .", "--media-path is not supported. The server reads no file"),
        ("-n 0", "at least 1"),
    ],
)
def test_a_refusal_has_the_flag_s_own_name(cli, line, words):
    outcome = cli("serve", "--port=0", *shlex.split(line))
    assert outcome.status == 2 and words in outcome.refusal() and "hf_secret" not in outcome.err


def test_llama_cpp_s_variables(served, cli, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "secret")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "99")
    assert served("m")[1].api_key == "secret" and "does not read LLAMA_ARG_CTX_SIZE" in served.notes
    assert served("m --api-key other")[1].api_key == "other"
    monkeypatch.setenv("LLAMA_API_KEY", "one,two")
    assert "LLAMA_API_KEY" in cli("serve", "m").err


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("http://127.0.0.1:1", True),
        ("http://[::1]:1/base", True),
        ("http://localhost.example", False),
        ("http://127.0.0.1:1@example.test", False),
    ],
)
def test_the_key_in_the_environment_stays_on_this_machine(monkeypatch, url, sent):
    from localspec.cli.server_options import client_key

    monkeypatch.setenv("LLAMA_API_KEY", "secret")
    assert client_key(url, None) == ("secret" if sent else None)


def test_run_takes_the_flags_a_schema_and_a_grammar(cli, tiny_llama, tmp_path):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=1), encoding="utf-16", newline="\r\n")
    line = ["run", "-m", tiny_llama, "-ngl", "99", "-sm", "layer", "--temp", "0", "Hi"]
    answer = cli(*line, "-j", json.dumps(schema))
    assert answer.status == 0 and json.loads(answer.out) in ({"n": 1}, {"n": 2})
    assert cli(*line, "-jf", tmp_path / "schema.json").out == answer.out
    assert cli(*line, "--grammar", 'root ::= "yes" | "no"').out in ("yes\n", "no\n")
    assert "type 'str' is not one of JSON's" in cli(*line, "-j", '{"type": "str"}').err
    cut_off = cli(*line, "-j", json.dumps(schema), "-n", 2)
    assert cut_off.status == 1 and "does not obey its format" in cut_off.err
    assert "--raw turns off" in cli(*line, "--raw", "--reasoning-effort", "low").refusal()
    assert "--sleep-idle-seconds is not an option" in cli(*line, "--sleep-idle-seconds", "1").refusal()
