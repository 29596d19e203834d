import json

import pytest

from localspec.bench.prompts import read_prompts
from localspec.errors import LocalspecError


def test_the_packaged_prompts():
    assert {name: len(texts) for name, texts in read_prompts().items()} == {"code": 2, "edit": 2, "json": 2, "prose": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_that_editors_use(tmp_path, encoding):
    prompts = {"café": ["Naïve\nquestion"]}
    path = tmp_path / "p.json"
    path.write_text(json.dumps(prompts, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert read_prompts(path) == prompts


@pytest.mark.parametrize(
    ("content", "expected"), [('["a", "b"]', {"prompts": ["a", "b"]}), ('{"one": "a"}', {"one": ["a"]})]
)
def test_short_forms(tmp_path, content, expected):
    (tmp_path / "p.json").write_text(content)
    assert read_prompts(tmp_path / "p.json") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{\n"a": ["x",]}', "line 2"),
        (b'{\n"a": ["caf\xe9"]}', "line 2: not UTF-8"),
        (b"{}", "no prompts"),
        (b"7", "no prompts"),
        (b'{"a": []}', "'a' needs"),
        (b'{"a": ["x", 3]}', "entry 2 of 'a'"),
        (b'{"a": [" "]}', "entry 1 of 'a'"),
        (b'{"a": ["\\ud800"]}', "entry 1 of 'a'"),
        (b'{"a": ["x"], "a": ["y"]}', "twice"),
        pytest.param(b"[" * 100_000, "not a list", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(LocalspecError, match=rf"p\.json.*{cause}"):
        read_prompts(tmp_path / "p.json")
