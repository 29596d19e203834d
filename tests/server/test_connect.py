"""localspec connect"""

import errno
import json
import os
import socket
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from localspec.harnesses import known

FILES = {
    "pi": (".pi/agent/models.json", json.loads),
    "dsh": (".dsh/cordis.patch.yml", yaml.safe_load),
    "hermes": (".hermes/config.yaml", yaml.safe_load),
    "opencode": (".config/opencode/opencode.json", json.loads),
    "codex": (".codex/config.toml", tomllib.loads),
    "claude": (".claude/settings.json", json.loads),
}
OFFLINE = ("--model", "qwen3.8-27b", "-c", 131072)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (
        "PI_CODING_AGENT_DIR",
        "DSH_HOME",
        "HERMES_HOME",
        "XDG_CONFIG_HOME",
        "CODEX_HOME",
        "CLAUDE_CONFIG_DIR",
        "LOCALSPEC_URL",
    ):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def existing(home, harness, text):
    path = home / FILES[harness][0]
    path.parent.mkdir(parents=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("harness", FILES)
def test_it_prints_what_it_would_write_with_the_served_context(home, localspec, scripted, harness):
    name, parse = FILES[harness]
    status, out, errors = localspec("connect", harness, "--url", f"{scripted.url}/v1/")
    assert status == 0 and all(fact in out for fact in (scripted.url, "synthetic", "8192")) and "/v1/v1" not in out
    assert str(home / name) in errors and not list(home.iterdir())
    assert ("Warning: Hermes will not start" in errors) == (harness == "hermes")
    assert localspec("connect", harness, "--url", scripted.url, "--write")[0] == 0
    assert parse((home / name).read_text()) == parse(out)
    assert "up to date" in localspec("connect", harness, "--url", scripted.url, "--write")[2]
    assert len(list((home / name).parent.iterdir())) == 1


def test_the_variable_names_the_server_unless_the_option_does(localspec, scripted, monkeypatch):
    def address(*options):
        return json.loads(localspec("connect", "pi", *options)[1])["providers"]["localspec"]["baseUrl"]

    monkeypatch.setenv("LOCALSPEC_URL", "desk.test:8080")
    assert address(*OFFLINE) == "http://desk.test:8080/v1"
    assert address(*OFFLINE, "--url", scripted.url) == f"{scripted.url}/v1"
    monkeypatch.setenv("LOCALSPEC_URL", "")
    assert address(*OFFLINE) == "http://127.0.0.1:9931/v1"


def test_pi_is_told_how_to_turn_thinking_off(localspec):
    [model] = json.loads(localspec("connect", "pi", *OFFLINE)[1])["providers"]["localspec"]["models"]
    assert model["thinkingLevelMap"] == {"off": "none"}


DECLARED = {
    "pi": lambda data: "image" in data["providers"]["localspec"]["models"][0]["input"],
    "dsh": lambda data: "image" in data[0]["config"]["providers"]["localspec"]["models"][0]["input"],
    "hermes": lambda data: data["model"]["supports_vision"],
    "opencode": lambda data: "image" in data["provider"]["localspec"]["models"]["m"]["modalities"]["input"],
    "codex": lambda data: data["features"]["view_image"],
}


@pytest.mark.parametrize("harness", DECLARED)
def test_image_input_is_declared_and_withdrawn(home, localspec, scripted, seeing_server, harness):
    def declared(*options):
        assert localspec("connect", harness, "--write", *options)[0] == 0
        name, parse = FILES[harness]
        return DECLARED[harness](parse((home / name).read_text()))

    offline = ("--url", scripted.url, "--model=m", "-c", 65536)
    assert declared("--url", seeing_server.url) and declared(*offline)
    assert not declared(*offline, "--no-vision") and not declared(*offline) and declared(*offline, "--vision")
    assert not declared("--url", seeing_server.url, "--no-vision")


def test_a_server_that_sees_no_images_withdraws_them(localspec, scripted):
    assert not DECLARED["pi"](json.loads(localspec("connect", "pi", "--url", scripted.url)[1]))


@pytest.mark.parametrize("words", [" [text]", " []", " text", "\n- text", "\n    - text\n    - audio", " &a\n  - text"])
def test_a_list_of_inputs_is_replaced_in_any_style(home, localspec, words):
    head = "- id: llm-pi-ai\n  config:\n    providers:\n      localspec:\n        models:\n        - id: qwen3.8-27b"
    path = existing(home, "dsh", head + f"\ninput:{words} # mine\nname: Q".replace("\n", "\n" + " " * 10) + "\n")
    assert localspec("connect", "dsh", "--write", "--vision", *OFFLINE)[0] == 0 and "# mine" in path.read_text()
    [model] = yaml.safe_load(path.read_text())[0]["config"]["providers"]["localspec"]["models"]
    assert (model["input"], model["name"]) == (["text", "image"], "Q")


def test_a_json_merge_keeps_the_rest_and_every_backup(home, localspec):
    mine = {
        "providers": {
            "other": {"apiKey": "é"},
            "localspec": {"models": [{"id": "qwen3.8-27b", "name": "Q"}, {"id": "b"}]},
        }
    }
    path = existing(home, "pi", before := "\ufeff" + json.dumps(mine))
    localspec("connect", "pi", "--write", *OFFLINE)
    between = path.read_text()
    localspec("connect", "pi", "--write", *OFFLINE[:-1], 65536)
    providers = json.loads(path.read_bytes())["providers"]
    first, second = providers["localspec"]["models"]
    assert (providers["other"], first["name"], first["contextWindow"], second) == (
        {"apiKey": "é"},
        "Q",
        65536,
        {"id": "b"},
    )
    assert [each.read_text() for each in sorted(path.parent.glob("*.before-localspec*"))] == [before, between]


def test_a_toml_merge_keeps_comments_and_puts_keys_above_the_tables(home, localspec):
    path = existing(
        home, "codex", '# mine\nmodel = "gpt"\n\n[model_providers.other]\nname = "o" # kept\n\n[tui]\nx = 1\n'
    )
    localspec("connect", "codex", "--write", *OFFLINE)
    merged = tomllib.loads(text := path.read_text())
    assert "# mine" in text and "# kept" in text and merged["tui"] == {"x": 1}
    assert (merged["model"], merged["model_context_window"]) == ("qwen3.8-27b", 131072)
    assert set(merged["model_providers"]) == {"other", "localspec"}


def test_a_yaml_merge_keeps_comments_tags_and_other_providers(home, localspec):
    mine = "# mine\n- id: other\n  disabled: !!js process.env.X\n"
    mine += "- id: llm-pi-ai\n  config:\n    providers:\n      a: {b: 'c'}\n"
    path = existing(home, "dsh", mine)
    localspec("connect", "dsh", "--write", *OFFLINE)
    assert path.read_text().startswith(mine)
    patches = yaml.safe_load(path.read_text().replace("!!js ", ""))
    assert [patch["id"] for patch in patches] == ["other", "llm-pi-ai", "agent-default-model"]
    assert set(patches[1]["config"]["providers"]) == {"a", "localspec"}


@pytest.mark.parametrize("text", ["", "# only a comment", "# a comment\nmodel: a-name\n"])
def test_a_file_with_little_in_it(home, localspec, text):
    path = existing(home, "hermes", text)
    localspec("connect", "hermes", "--write", *OFFLINE)
    assert path.read_text().startswith(text.partition("\n")[0])
    assert yaml.safe_load(path.read_text())["model"]["default"] == "qwen3.8-27b"


@pytest.mark.parametrize("name", ["no", "on", "1:30", 'a"b\n# c', "é🦙\x7f\x85\u2028\\"])
@pytest.mark.parametrize("harness", ["hermes", "codex"])
def test_a_models_name_stays_text(localspec, harness, name):
    model = FILES[harness][1](localspec("connect", harness, "--model", name, "-c", 65536)[1])["model"]
    assert (model["default"] if harness == "hermes" else model) == name


@pytest.mark.parametrize(
    ("harness", "text", "cause"),
    [
        ("opencode", '// a comment\n{"a": 1 "b": 2}', "not valid JSON: Expecting ',' delimiter: line 2"),
        ("opencode", "{,}", "not valid JSON"),
        ("opencode", "{} " + "/* " * 100_000, "not valid JSON"),
        ("pi", "[]", "its top level is a list, where a table is needed"),
        ("pi", '{"providers": [{"name": "mine"}]}', "`providers` is a list"),
        ("pi", "[" * 100_000, "nested too deeply"),
        ("claude", "{}".encode("utf-16"), "not UTF-8"),
        ("claude", " " * 1_000_001, "over 1 MB"),
        ("codex", "a = ", "not valid TOML"),
        ("codex", "[[model_providers]]\nname = 'mine'\n", "`model_providers` is a list"),
        ("codex", "[model]\nname = 'mine'\n", "`model` is a table"),
        ("hermes", "a: 1\napi_key: [sesame", "not valid YAML"),
        ("hermes", "a: 1\n---\nb: 2\n", "single document"),
        ("hermes", "a: \0", "not valid YAML"),
        ("hermes", "a: !!bool maybe", "does not fit its tag"),
        ("hermes", "model: &m {a: *m}", "&m contains itself"),
        ("hermes", "- " * 100_000, "nested too deeply"),
        ("dsh", "a: 1", "its top level is a table"),
        ("dsh", "- id: llm-pi-ai\n  config: !!js load()\n", "`0.config` is tagged !!js"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_file_that_cannot_be_merged_is_left_as_it_is(home, localspec, harness, text, cause):
    assert_refused(localspec, harness, existing(home, harness, text), cause)


def assert_refused(localspec, harness, path, cause):
    before = path.read_bytes()
    status, _, errors = localspec("connect", harness, "--write", *OFFLINE)
    assert status == 1 and str(path) in errors and cause in errors and len(errors.splitlines()) == 1
    assert "sesame" not in errors and [each.read_bytes() for each in path.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    ("right", "wrong"), [("x = 1", "x = 1.0"), ("x = 1", "x = true"), ("x = 1", ""), ("[t]", ""), ("[t]", "[t")]
)
def test_an_edit_that_changes_anything_else_is_not_written(home, localspec, monkeypatch, right, wrong):
    put = known.TOML.put
    monkeypatch.setattr(known, "TOML", replace(known.TOML, put=lambda *edit: put(*edit).replace(right, wrong)))
    assert_refused(localspec, "codex", existing(home, "codex", "[t]\nx = 1\n"), "`model` cannot be set")


def test_a_read_only_file_is_left_as_it_is(home, localspec):
    (path := existing(home, "codex", "x = 1\n")).chmod(0o444)
    assert_refused(localspec, "codex", path, "read-only")


@pytest.mark.parametrize("room", [0, 100])
def test_a_full_disk_leaves_the_file_and_nothing_else(home, localspec, monkeypatch, room):
    path, write_bytes = existing(home, "codex", "x = 1\n"), Path.write_bytes

    def write_what_fits(self, content):
        if write_bytes(self, content[:room]) < len(content):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_what_fits)
    assert_refused(localspec, "codex", path, "disk filled up")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)])
def test_what_is_not_a_file_is_neither_read_nor_replaced(home, localspec, make):
    (path := existing(home, "codex", "")).unlink()
    make(path)
    before = path.lstat()
    status, _, errors = localspec("connect", "codex", "--write", *OFFLINE)
    assert (
        status == 1 and str(path) in errors and len(errors.splitlines()) == 1 and path.lstat().st_ino == before.st_ino
    )


@pytest.mark.parametrize(
    ("harness", "text"), [("codex", "# é\r\nx = 1"), ("hermes", "# é\r\nx: 1"), ("opencode", "// é\r\n{}")]
)
def test_a_file_from_windows_keeps_its_byte_order_mark_and_line_ends(home, localspec, harness, text):
    path = existing(home, harness, "\ufeff" + text)
    assert localspec("connect", harness, "--write", *OFFLINE)[0] == 0
    merged = path.read_bytes().decode()
    assert merged.startswith("\ufeff" + text.removesuffix("}")) and "qwen3.8-27b" in merged
    assert merged.count("\n") == merged.count("\r\n") > 4 and not merged.endswith("\n")
    assert "up to date" in localspec("connect", harness, "--write", *OFFLINE)[2]


@pytest.mark.parametrize("beside", [True, False])
def test_opencode_jsonc_is_the_file_to_change_where_there_is_one(home, localspec, beside):
    plain = existing(home, "opencode", "{}")
    (commented := plain.with_suffix(".jsonc")).write_text('{"model": "theirs"} // mine')
    if not beside:
        plain.unlink()
    localspec("connect", "opencode", "--write", *OFFLINE)
    assert json.loads(commented.read_text().removesuffix("// mine"))["model"] == "localspec/qwen3.8-27b"
    assert plain.read_text() == "{}" if beside else not plain.exists()


@pytest.mark.parametrize(
    ("harness", "text", "warned"),
    [
        ("codex", "profile = 'a'\n[profiles.a]\nmodel = 'b'\n", True),
        ("codex", "[profiles.a]\nmodel = 'b'\n", False),
        ("opencode", '{"enabled_providers": ["a"]}', True),
        ("opencode", '{"disabled_providers": ["localspec"]}', True),
        ("opencode", '{"enabled_providers": ["localspec"], "disabled_providers": ["a"]}', False),
    ],
)
def test_a_setting_of_the_users_that_defeats_ours_is_named(home, localspec, harness, text, warned):
    existing(home, harness, text)
    status, _, errors = localspec("connect", harness, "--write", *OFFLINE)
    assert status == 0 and ("Warning" in errors) == warned


@pytest.mark.parametrize(("text", "warned"), [("[]", False), ("- {id: llm-pi-ai, config: {providers: {a: {}}}}", True)])
def test_a_dsh_profile_whose_providers_would_be_hidden_is_named(home, localspec, text, warned):
    (profile := home / ".dsh/profiles/web/cordis.patch.yml").parent.mkdir(parents=True)
    profile.write_text(text)
    assert (str(profile) in localspec("connect", "dsh", "--write", *OFFLINE)[2]) == warned


@pytest.mark.parametrize("harness", FILES)
def test_only_a_file_that_holds_the_key_becomes_private(home, localspec, harness):
    (path := existing(home, harness, "")).chmod(0o644)
    localspec("connect", harness, "--write", "--api-key=sesame", *OFFLINE)
    assert path.stat().st_mode & 0o777 == (0o600 if "sesame" in path.read_text() else 0o644)


def test_pi_takes_a_key_for_neither_a_command_nor_a_variable(localspec):
    printed = json.loads(localspec("connect", "pi", "--api-key=!a!$b", *OFFLINE)[1])
    assert printed["providers"]["localspec"]["apiKey"] == "$!a!$$b"


def test_a_link_stays_a_link_and_a_key_makes_the_file_private(home, localspec):
    (home / "dotfile").write_text("{}")
    (home / "dotfile").chmod(0o664)
    (home / ".claude").mkdir()
    (link := home / ".claude/settings.json").symlink_to(home / "dotfile")
    localspec("connect", "claude", "--write", *OFFLINE)
    assert link.is_symlink() and link.stat().st_mode & 0o777 == 0o664
    localspec("connect", "claude", "--write", "--api-key=sesame", *OFFLINE)
    assert (
        json.loads(link.read_text())["env"]["ANTHROPIC_AUTH_TOKEN"] == "sesame" and link.stat().st_mode & 0o777 == 0o600
    )


def test_claude_code_is_told_to_outwait_a_long_prefill_and_to_keep_its_tools_fixed(localspec):
    variables = json.loads(localspec("connect", "claude", *OFFLINE)[1])["env"]
    assert variables["CLAUDE_STREAM_IDLE_TIMEOUT_MS"] == variables["API_TIMEOUT_MS"] == "3600000"
    assert (variables["ENABLE_TOOL_SEARCH"], variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("false", "32768")


def test_mistakes_are_named(localspec, scripted):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{silent.getsockname()[1]}"
        for arguments, named in [
            (["pi", "--url", nobody], "localspec serve"),
            (["pi", "--url", f"{scripted.url}/elsewhere"], "Not Found"),
            (["pi", "--url", f"ftp://{nobody}"], "no server's address"),
            (["vim", "--url", nobody], "one of pi, dsh"),
            (["pi", "--url", nobody, "-c", 4096], "Give both"),
            (["pi", "--url", nobody, "--model", "\udcff", "-c", 4096], "UTF-8"),
        ]:
            status, _, errors = localspec("connect", *arguments)
            assert status and named in errors
