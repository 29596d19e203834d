"""The exact text that a merge gives."""

import pytest

from localspec.harnesses.formats import JSON, TOML, YAML

CODEX = {"m": "new", "p": {"ours": {"u": 1}}}
HERMES = {"model": {"p": "new"}}
DSH = [{"id": "a", "config": {"p": {"u": 1}}}]
OPENCODE = {"p": {"u": 1}}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('p.x.n = 1\nsandbox = "ro"\n', 'p.x.n = 1\np.ours.u = 1\nsandbox = "ro"\nm = "new"\n'),
        ("m='old' # c\np = {x = {n = 1}}\n", 'm="new" # c\np = {x = {n = 1}, ours = { u = 1 }}\n'),
        ("m='new'\np = {\n  x = 1, # c\n}\n", "m='new'\np = {\n  x = 1, # c\n  ours = { u = 1 },\n}\n"),
        ("#:schema s\n# c\n[p.x]\n", '#:schema s\nm = "new"\n\n# c\n[p.x]\n\n[p.ours]\nu = 1\n'),
        ("m='new'\n[p.ours.h]\n[[t]]\nu=2\n", "m='new'\n[p.ours.h]\n[[t]]\nu=2\n\n[p.ours]\nu = 1\n"),
        ("[profiles.a]\nm=nan\n[p.ours] # c\n[t]\n", 'm = "new"\n\n[profiles.a]\nm=nan\n[p.ours] # c\nu = 1\n[t]\n'),
        ("d = 1979-05-27 07:32:00Z # c", 'd = 1979-05-27 07:32:00Z # c\nm = "new"\n\n[p.ours]\nu = 1'),
    ],
)
def test_toml(old, new):
    assert TOML.merged(old, CODEX) == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "model: &m # c\n  p: old\n  k: no\naux: *m\nb: {<<: *m}\n",
            'model: # c\n  p: "new"\n  k: no\naux: &m {p: old, k: no}\nb: {<<: *m}\n',
        ),
        ("aux: &m {p: old, k: 010}\nmodel: *m\n", 'aux: &m {p: old, k: 010}\nmodel: {p: "new", k: 010}\n'),
        ("aux: &m {p: old}\nmodel:\n    <<: *m\n", 'aux: &m {p: old}\nmodel:\n    <<: *m\n    p: "new"\n'),
        ("model:\n  p: &p old\naux: *p\n", 'model:\n  p: "new"\naux: &p old\n'),
        ("d: &d {model: {k: 1}}\n<<: *d\n", 'd: &d {model: {k: 1}}\n<<: *d\nmodel: {k: 1, p: "new"}\n'),
        ("model: {p: a}\nmodel: {p: b}\n", 'model: {p: a}\nmodel: {p: "new"}\n'),
        ("model: a-name\t# c\nx: .nan\n", 'model:\t# c\n  p: "new"\nx: .nan\n'),
        ("t:\n  a: 1\n  # b: 2\n# end\n", 't:\n  a: 1\n  # b: 2\nmodel:\n  p: "new"\n# end\n'),
        ("t: |\n  text", 't: |-\n  text\nmodel:\n  p: "new"'),
        ("---\n# c\n...\n", '---\n# c\nmodel:\n  p: "new"\n...\n'),
        ("---", '---\nmodel:\n  p: "new"'),
        ("---\n# c", '---\n# c\nmodel:\n  p: "new"'),
    ],
)
def test_yaml_tables(old, new):
    assert YAML.merged(old, HERMES) == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# c\n[]\n", '# c\n- id: "a"\n  config:\n    p:\n      u: 1\n'),
        ("[] # c\n", '# c\n- id: "a"\n  config:\n    p:\n      u: 1\n'),
        (
            "- {id: a, config: {k: 2026-13-01}}\n- {id: a, disabled: !!js x}\n",
            "- {id: a, config: {k: 2026-13-01, p: {u: 1}}}\n- {id: a, disabled: !!js x}\n",
        ),
        (
            "- {id: b, config: &c {k: !!js x.y}}\n- {id: a, config: *c}\n",
            "- {id: b, config: &c {k: !!js x.y}}\n- {id: a, config: {k: !!js x.y, p: {u: 1}}}\n",
        ),
    ],
)
def test_yaml_lists(old, new):
    assert YAML.merged(old, DSH) == new


def test_what_aliases_repeat_a_billion_times_is_neither_expanded_nor_walked():
    old = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert YAML.merged(old, HERMES) == old + 'model:\n  p: "new"\n'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('{\n\t"a": "//" // c\n}\n', '{\n\t"a": "//", // c\n\t"p": {\n\t\t"u": 1\n\t}\n}\n'),
        ('{"p": {\n  "a": ",}",\n  /* c */\n}}', '{"p": {\n  "a": ",}",\n  /* c */\n  "u": 1,\n}}'),
        ('{"n":[1.10,1e999,-0,"\\u00e9\\ud800"]}', '{"n":[1.10,1e999,-0,"\\u00e9\\ud800"], "p": {"u": 1}}'),
        ('{"p": {"u": 2}, "p": {"u": true}}', '{"p": {"u": 2}, "p": {"u": 1}}'),
        ("// c\n{}\n", '// c\n{\n  "p": {\n    "u": 1\n  }\n}\n'),
        ("// c", '// c\n{\n  "p": {\n    "u": 1\n  }\n}'),
    ],
)
def test_json(old, new):
    assert JSON.merged(old, OPENCODE) == new
