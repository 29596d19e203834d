"""localspec connect"""

import json
import socket
import tomllib

import pytest
import yaml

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
    ):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def existing(home, harness, text):
    path = home / FILES[harness][0]
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("harness", FILES)
def test_it_prints_what_it_would_write_with_the_served_context(home, localspec, scripted, harness):
    name, parse = FILES[harness]
    status, out, errors = localspec("connect", harness, "--url", f"{scripted.url}/v1/")
    assert status == 0 and all(fact in out for fact in (scripted.url, "stand-in", "8192")) and "/v1/v1" not in out
    assert str(home / name) in errors and not list(home.iterdir())
    assert ("Warning: Hermes will not start" in errors) == (harness == "hermes")
    assert localspec("connect", harness, "--url", scripted.url, "--write")[0] == 0
    assert parse((home / name).read_text()) == parse(out)
    assert "up to date" in localspec("connect", harness, "--url", scripted.url, "--write")[2]
    assert len(list((home / name).parent.iterdir())) == 1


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
    providers = json.loads(path.read_text())["providers"]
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


@pytest.mark.parametrize("name", ["no", "on", "1:30", 'a"b\n# c'])
@pytest.mark.parametrize("harness", ["hermes", "codex"])
def test_a_models_name_stays_text(localspec, harness, name):
    model = FILES[harness][1](localspec("connect", harness, "--model", name, "-c", 65536)[1])["model"]
    assert (model["default"] if harness == "hermes" else model) == name


@pytest.mark.parametrize(
    ("harness", "text"),
    [("opencode", "// a comment\n{}"), ("pi", "[]"), ("codex", "a = "), ("hermes", "a: ["), ("dsh", "a: 1")],
)
def test_a_file_that_cannot_be_merged_is_left_as_it_is(home, localspec, harness, text):
    path = existing(home, harness, text)
    status, _, errors = localspec("connect", harness, "--write", *OFFLINE)
    assert status == 1 and str(path) in errors and len(errors.splitlines()) == 2
    assert [each.read_text() for each in path.parent.iterdir()] == [text]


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
        ]:
            status, _, errors = localspec("connect", *arguments)
            assert status and named in errors
