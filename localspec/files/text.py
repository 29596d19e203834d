"""Text as users' editors save it."""

import codecs


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, unless a BOM says otherwise: nothing is guessed. Every line end becomes \\n."""
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # first, as one begins with UTF-16's BOM
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    return content.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")
