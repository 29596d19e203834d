"""Parses a TOML file that a person edits."""

import re
import tomllib
from pathlib import Path
from typing import Any

from localspec.errors import LocalspecError
from localspec.files.disk import read_error
from localspec.files.text import decode_text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := decode_text(path.read_bytes()))
    except OSError as error:
        raise read_error(path, error) from None
    except UnicodeDecodeError:
        raise LocalspecError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise LocalspecError(f"{path} is not valid TOML: {error}. {_cure(text, str(error))}") from None


def _cure(text: str, error: str) -> str:
    """Web pages and word processors put in characters that look like the right ones."""
    place, lines = re.search(r"at line (\d+)", error), text.splitlines()
    line = "".join(lines[int(place[1]) - 1 :][:1]) if place else ""
    if "\xa0" in line:
        return "That line has a no-break space: type a plain one."
    return "That line has curly quotes: type straight ones." if re.search("[“”‘’]", line) else "Correct that line."
