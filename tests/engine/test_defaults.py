"""What a model's entry and a server's flags fill in."""

import inspect
import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.replies import open_engine, reply
from support.tiny_models import CHAT_TEMPLATE

import localspec
from localspec.cli.options import engine_options, for_serving
from localspec.engine.defaults import with_entry
from localspec.engine.engine import Engine
from localspec.engine.loading.fitting import fit
from localspec.engine.requests import Chat, EngineOptions, Render, Request, Sampling
from localspec.errors import LocalspecError
from localspec.hub.catalogue import load_catalogue
from localspec.hub.resolve import look_up

THINKING = Path(__file__).parents[1] / "server/thinking_xml.jinja"
HELLO = [{"role": "user", "content": "Hello"}]
ENTRY = {
    "device": "hip:0,1",
    "split": "layer",
    "tensor_split": "3,1",
    "kernels": "safe",
    "device_draft": "cpu",
    "expert_vram": 2000,
    "cache_type_k": "q8_0",
    "cache_type_v": "q4_0",
    "cache_ram": -1,
    "cache_disk": 100,
    "draft_max": 5,
    "threads": 3,
    "parallel": 2,
}


def write_entry(catalogue, **keys):
    catalogue.write_text("[models.mine]\n" + "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items()))


@pytest.mark.parametrize(
    ("given", "set_aside"),
    [
        ({}, []),
        ({"cache_type_k": "f16", "parallel": 4}, []),  # given, though they are the defaults
        ({"device": "auto"}, ["split", "tensor_split", "kernels", "device_draft", "expert_vram"]),
        ({"n_cpu_moe": 3}, ["expert_vram"]),
        ({"draft": "none"}, ["draft_max", "device_draft"]),
        ({"draft_len": 2, "split": "tensor"}, ["draft_max", "tensor_split"]),
    ],
)
def test_the_command_line_wins_over_the_entry(user_catalogue, given, set_aside):
    write_entry(user_catalogue, path="a.gguf", **ENTRY)
    options = with_entry(for_serving(engine_options(**given)("mine")))
    assert options == EngineOptions("mine", **{key: ENTRY[key] for key in ENTRY.keys() - set_aside} | given)
    assert with_entry(options) == options


def test_an_entry_can_hold_every_loading_option(user_catalogue):
    more = {"draft": "none", "draft_len": 1, "image_min_tokens": 1, "image_max_tokens": 2, "mmproj": "none"}
    write_entry(user_catalogue, path="a.gguf", **ENTRY, **more, chat_template_file="t.jinja")
    held = load_catalogue().entries["mine"].options
    flags = set(inspect.signature(engine_options).parameters) - {"gpu_layers", "n_cpu_moe", "no_mmproj"}
    assert {*held, "context", "mmproj"} == flags == set(localspec.LoadOptions.__annotations__)
    assert held["chat_template_file"] == str(user_catalogue.with_name("t.jinja"))
    assert with_entry(engine_options()("mine")).parallel == 1


def test_loading_and_fit_obey_the_entry(user_catalogue, tiny_llama):
    write_entry(user_catalogue, path=str(tiny_llama), draft="none", threads=1, cache_type_k="f32", system="Be brief.")
    plain, options = EngineOptions(str(tiny_llama), draft="none"), EngineOptions("mine")
    assert fit(options).total_bytes == fit(replace(plain, cache_type_k="f32")).total_bytes != fit(plain).total_bytes
    with Engine(options) as engine:
        assert (engine.info.drafters, engine.info.threads) == ((), 1)
        rendered = engine.answer(Render(Chat(HELLO)))
        assert rendered.text.startswith("<|im_start|>system\nBe brief.<|im_end|>")
        assert reply(engine, Chat(HELLO), max_tokens=1).prompt_ids == rendered.ids
        assert "brief" not in engine.answer(Render(Chat([{"role": "developer", "content": "Mine."}, *HELLO]))).text
        assert engine.info.template_caps["supports_tools"]


@pytest.mark.parametrize(
    ("only", "given", "expected"),
    [
        (["mtp", "lookup"], {}, ("mtp,lookup", 4)),
        (["mtp"], {"draft_len": 2}, ("mtp", 2)),
        (["mtp"], {"draft": "auto"}, ("auto", None)),
        ([], {"draft_len": 2}, ("auto", 2)),
    ],
)
def test_an_entry_keeps_the_winner_of_a_benchmark(user_catalogue, only, given, expected):
    write_entry(user_catalogue, path="a.gguf", draft_only=only, draft_len=4)
    options = with_entry(engine_options(**given)("mine"))
    assert (options.draft, options.draft_len) == expected


def test_aliases(user_catalogue):
    user_catalogue.write_text(
        '[models.smollm2-135m]\naliases = ["Claude-Haiku-*", "opus[1m]"]\n[models.smollm2-360m]\naliases = "claude-*"\n'
    )
    names = ["claude-haiku-4-5", "CLAUDE-opus-5", "opus[1m]", "opus1", "gpt-4o"]
    assert list(map(load_catalogue().aliased, names)) == ["smollm2-135m", "smollm2-360m", "smollm2-135m", None, None]
    assert look_up("Opus[1m]")[0] == "smollm2-135m"
    user_catalogue.write_text('[models.smollm2-135m]\naliases = ["smollm2-360m"]\n')
    with pytest.raises(LocalspecError, match="names smollm2-360m already"):
        load_catalogue()


@pytest.fixture(scope="module")
def served(tiny_llama):
    usual = Chat((), effort="low", thinking_budget=3, variables={"enable_thinking": False})
    defaults = Request(usual, Sampling(0, repeat_penalty=1.5, logit_bias={40: 99}), max_tokens=5)
    with open_engine(tiny_llama, defaults=defaults, chat_template_file=str(THINKING)) as engine:
        yield engine


@pytest.mark.parametrize(
    ("asked", "hint"),
    [
        ({}, None),
        ({"variables": {"enable_thinking": True}}, "briefly"),
        ({"effort": "high"}, "at length"),
        ({"variables": {"reasoning_effort": "xhigh"}}, "at length"),
        ({"effort": "none"}, None),
    ],
)
def test_a_request_s_thinking_wins_over_the_server_s(served, asked, hint):
    text = served.answer(Render(Chat(HELLO, **asked))).text
    assert f"Think {hint}" in text and text.endswith("<think>\n") if hint else text.endswith("</think>\n\n")


def test_a_server_s_flags_are_the_defaults_of_its_requests(served):
    def finished(prompt="Hi", **fields):
        return list(served.generate(Request(prompt, **fields)))[-1]

    assert finished().ids == (40,) * 5 and finished().sampling == served.info.sampling
    own = finished(sampling=Sampling(0.5, logit_bias={41: 999}), max_tokens=7)
    assert own.ids == (41,) * 7 and (own.sampling["temperature"], own.sampling["repeat_penalty"]) == (0.5, 1.5)
    assert finished(Chat(HELLO, effort="low"), max_tokens=30).ids[:4].count(40) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read"),
        ("<!DOCTYPE html>{% messages %}", "save the raw file"),
        ("{% for message in messages %}", "t.jinja: the chat template failed"),
    ],
)
def test_a_bad_template_file_fails_the_load(tiny_llama, tmp_path, content, cause):
    if content:
        (tmp_path / "t.jinja").write_text(content)
    with pytest.raises(LocalspecError, match=cause):
        open_engine(tiny_llama, chat_template_file=str(tmp_path / "t.jinja"))


def test_a_template_file_as_an_editor_saves_it(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text(f"{CHAT_TEMPLATE} \n\n", encoding="utf-8-sig", newline="\r\n")
    with open_engine(tiny_llama, chat_template_file=str(tmp_path / "t.jinja")) as engine:
        assert engine.info.chat_template == CHAT_TEMPLATE


def test_fewer_layers_than_the_model_has_are_refused_on_a_card(tiny_llama):
    options = EngineOptions(str(tiny_llama), gpu_layers=1)
    with pytest.raises(LocalspecError, match="-ngl 1 would leave"):
        fit(options, cards=1)
    assert fit(replace(options, gpu_layers=99), cards=1).fits and fit(options).fits
