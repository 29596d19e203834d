"""Files of random shapes are merged, never refused, and other parsers find only our keys changed."""

import copy
import json
import random
import re
import tomllib

import pytest
import yaml
from harnesses.shapes import Json, Toml, Yaml, near

from localspec.harnesses.known import HARNESSES, Server

SERVER = Server("http://127.0.0.1:1", "no: #é", 65536, "k", vision=True)


def read_json(text):
    """The generator's comments all hold the word "note", and none of its strings has a comma before a line break."""
    text = re.sub(r"// note[^\n]*|/\* note.*?\*/", "", text, flags=re.DOTALL)
    return json.loads(re.sub(r",(?=\s*\n\s*[]}])", "", text))


def read_yaml(text):
    return json.loads(json.dumps(yaml.safe_load(text)))  # so that aliases share nothing


FORMATS = {"JSON": (Json, read_json), "TOML": (Toml, tomllib.loads), "YAML": (Yaml, read_yaml)}


def expected(theirs, ours):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return theirs | {key: expected(theirs.get(key), value) for key, value in ours.items()}
    if isinstance(ours, list) and isinstance(theirs, list) and isinstance(ours[0], dict):
        by_id = {each["id"]: each for each in copy.deepcopy(ours)}
        return [expected(each, by_id.pop(each.get("id"), {})) for each in theirs] + list(by_id.values())
    return ours


def check(harness, seed):
    rng, configuration = random.Random(seed), HARNESSES[harness](SERVER)
    form, settings = configuration.format, configuration.settings
    writer, read = FORMATS[form.name]
    old = writer(rng).document(near(rng, settings))
    if rng.random() < 0.3:
        old = old.removesuffix("\n")
    if crlf := "\n" in old and rng.random() < 0.3:
        old = old.replace("\n", "\r\n")
    new = form.merged(old, settings)
    assert read(new) == expected(read(old), settings), (seed, old, new)
    assert re.findall(r"note\d+\.", new) == re.findall(r"note\d+\.", old), (seed, old, new)
    assert set(re.findall(r"\r?\n|\r", new)) <= {"\r\n" if crlf else "\n"}, (seed, old, new)
    assert not old.strip() or new.endswith("\n") == old.endswith("\n"), (seed, old, new)
    assert form.merged(new, settings) == new


@pytest.mark.parametrize("harness", HARNESSES)
def test_only_our_keys_change_and_every_comment_and_line_end_stays(harness):
    for seed in range(150):
        check(harness, seed)
