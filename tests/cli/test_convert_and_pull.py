from pathlib import Path


def test_convert_names_its_output_and_never_overwrites_unasked(cli, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = tiny_llama.parent
    output = Path(cli("convert", checkpoint).out.strip())
    assert output == Path(f"{checkpoint.name}-Q8_0.gguf")
    assert output.read_bytes() == tiny_llama.read_bytes()

    assert "--force" in cli("convert", checkpoint, "-o", output, "--outtype", "q4_0").refusal()
    assert output.read_bytes() == tiny_llama.read_bytes()

    assert cli("convert", checkpoint, "-o", output, "--outtype", "q4_0", "--force").status == 0
    assert output.stat().st_size < tiny_llama.stat().st_size


def test_a_refused_conversion_leaves_nothing(cli, tiny_llama, tmp_path):
    assert "Q8_0" in cli("convert", tiny_llama.parent, "-o", tmp_path / "a.gguf", "--outtype", "q3").refusal()
    assert "config.json" in cli("convert", tmp_path, "-o", tmp_path / "a.gguf").refusal()
    assert "folder" in cli("convert", tiny_llama.parent, "-o", tmp_path).refusal()
    assert list(tmp_path.iterdir()) == []


def test_pull_converts_the_model_and_its_draft_once(cli, smollm_checkpoint, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "localspec").mkdir()
    (tmp_path / "localspec/models.toml").write_text(f'[models.mine]\npath = "{tiny_llama}"\ndraft = ["smollm2-135m"]\n')
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))

    first = cli("pull", "mine")
    target, draft = map(Path, first.out.splitlines())
    assert target == tiny_llama
    assert draft.is_relative_to(tmp_path / "data")
    assert draft.is_file()
    assert "Converting smollm2-135m" in first.err

    second = cli("pull", "mine")
    assert (second.out, second.err) == (first.out, "")
