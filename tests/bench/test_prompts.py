import json
import time

import pytest

from localspec.bench.prompts import gather, read_prompts
from localspec.conversations.records import Conversation, Question, Reply, Setup, Turn
from localspec.conversations.store import as_file
from localspec.errors import LocalspecError

ASKED = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "left out"}]
SAVED = as_file(Conversation(Setup(system="s"), [Turn(Question("a"), Reply("b")), Turn(Question("c"), Reply("d"))]))


def texts(prompts):
    return {
        category: ["|".join(message["content"] for message in prompt.chat.messages) for prompt in group]
        for category, group in prompts.items()
    }


def test_the_packaged_prompts():
    assert {name: len(texts) for name, texts in read_prompts().items()} == {"code": 2, "edit": 2, "json": 2, "prose": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_that_editors_use(tmp_path, encoding):
    prompts = {"café": ["Naïve\nquestion"]}
    path = tmp_path / "p.json"
    path.write_text(json.dumps(prompts, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert texts(read_prompts([path])) == prompts


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.json", '["a", "b"]', {"prompts": ["a", "b"]}),
        ("p.json", '{"one": "a"}', {"one": ["a"]}),
        ("p.txt", "a\r\n\r\nb \r\n", {"prompts": ["a", "b"]}),
        ("p.json", json.dumps(ANSWERED), {"prompts": ["s|a"]}),
        ("p.json", json.dumps({"model": "m", "messages": ASKED}), {"prompts": ["s|a"]}),
        ("p.json", json.dumps({"one": [ASKED, "b"]}), {"one": ["s|a", "b"]}),
        ("p.jsonl", '{"prompt": "a", "category": "one"}\n\n"b"\n', {"one": ["a"], "prompts": ["b"]}),
        ("p", f"{json.dumps({'messages': ASKED})}\n{json.dumps(ANSWERED)}", {"prompts": ["s|a", "s|a"]}),
        ("p.jsonl", SAVED.decode(), {"chats": ["s|a|b|c"]}),
        ("p.jsonl", json.dumps([{"messages": ASKED}, {"prompt": "b"}]), {"prompts": ["s|a", "b"]}),
        ("p.jsonl", json.dumps(ASKED), {"prompts": ["s|a"]}),
    ],
    ids=range(11),
)
def test_every_form_gives_all_its_prompts(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert texts(read_prompts([tmp_path / name])) == expected


def test_a_text_with_code_is_one_prompt_or_refused(tmp_path):
    (path := tmp_path / "p.txt").write_text(text := "Fix it:\ndef f():\n    pass\n")
    with pytest.raises(LocalspecError, match="use -f FILE"):
        read_prompts([path])
    assert texts(gather([], [path], ["b"], [])) == {"prompts": [text, "b"]}


@pytest.mark.parametrize("text", ["a\nb\n\nc", "a\n \n\nb\nc\n", "a\n```\nb"])
def test_paragraphs_of_several_lines_and_fences_are_refused(tmp_path, text):
    (path := tmp_path / "p.txt").write_text(text)
    with pytest.raises(LocalspecError, match="use -f FILE"):
        read_prompts([path])


def test_long_lines_are_read_at_once(tmp_path):
    (path := tmp_path / "p.txt").write_text(f"{'word ' * 300}\n" * 3)
    start = time.process_time()
    assert len(read_prompts([path])["prompts"]) == 3
    assert time.process_time() - start < 0.5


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
        (b'"a"\n{"text": "b"}', "line 2 has neither"),
        (b'[{"role": "robot", "content": "a"}]', "role"),
        (b'{"a": ["x"], "a": ["y"]}', "twice"),
        pytest.param(b"[" * 100_000, "not a list", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(LocalspecError, match=rf"p\.json.*{cause}"):
        read_prompts([tmp_path / "p.json"])
