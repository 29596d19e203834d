"""The test tools hold some libraries back, so a plain install could get a release that no test has met."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def ceilings(requirement):
    return [each for each in requirement.specifier if each.operator in ("<", "<=", "==", "~=")]


def test_a_library_that_transformers_holds_below_its_next_major_release_is_held_there_for_users_too():
    ours = {canonicalize_name(each.name): each for each in map(Requirement, PROJECT["dependencies"])}
    theirs = [each for each in map(Requirement, metadata.requires("transformers")) if not each.marker]
    held = [canonicalize_name(each.name) for each in theirs if ceilings(each) and canonicalize_name(each.name) in ours]
    assert "tokenizers" in held
    for name in held:
        next_major = f"{int(metadata.version(name).partition('.')[0]) + 1}.0"
        assert next_major not in ours[name].specifier, name
