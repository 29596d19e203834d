"""Text as users' editors save it."""

import codecs
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.disk import read_error


def read_text(path: Path, most_mib: int = 1) -> str:
    """A file that the user names, such as a template or a schema."""
    try:
        with path.open("rb") as file:
            content = file.read((most_mib << 20) + 1)
        if len(content) > most_mib << 20:
            raise LocalspecError(f"{path} is larger than {most_mib} MiB. Check the path, or give a part.")
        return decode_text(content)
    except OSError as error:
        raise read_error(path, error) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LocalspecError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, unless a BOM says otherwise: nothing is guessed. Every line end becomes \\n."""
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # first, as one begins with UTF-16's BOM
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    return content.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")
