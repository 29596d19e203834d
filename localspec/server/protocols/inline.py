"""Files that a request carries as base64. A URL, a path or a file's id is never followed."""

import binascii
import io
import re

_DATA_URL = re.compile(r"\s{0,99}data:([^,]{0,999});\s*base64\s*(?:;[^,]{0,999})?,", re.IGNORECASE)
_IMAGE = re.compile(r"\s{0,99}(?:iVBORw0KGg|[/_]9j[/_]|R0lGOD[dl]h|UklGR.{7}RUJQ)")  # PNG, JPEG, GIF or WebP
_TEXT_TYPES = ("text/", "application/json")
_STANDARD = bytes.maketrans(b"-_", b"+/")
_SPACES = " \t\r\n"
_SLICE = 1 << 20  # other threads run between two


class Inline:
    """A data URL, or bare base64. As that may look like a path, it needs an image's signature unless `is_base64`."""

    def __init__(self, text: object, *, is_base64: bool = False) -> None:
        self._text = text if isinstance(text, str) else ""
        header = _DATA_URL.match(self._text)
        media_type, self._start = (header[1].strip().lower(), header.end()) if header else ("", 0)
        self.is_text = media_type.startswith(_TEXT_TYPES)
        self.is_image = media_type.startswith("image/") or bool(_IMAGE.match(self._text, self._start))
        self._is_base64 = bool(header) or self.is_image or (is_base64 and bool(self._text))

    def data(self) -> bytes:
        """Raises a ValueError whose words follow "because"."""
        if not self._is_base64:
            raise ValueError("the server takes inline base64 data only, and follows no URL, path or file id")
        tail = self._text[-99:]
        end = len(self._text) - len(tail) + len(tail.rstrip("=" + _SPACES))
        data, rest = io.BytesIO(), b""
        try:
            for start in range(self._start, end, _SLICE):
                part = self._text[start : min(start + _SLICE, end)].encode("ascii")
                digits = rest + part.translate(_STANDARD, _SPACES.encode())
                whole = len(digits) // 4 * 4
                data.write(binascii.a2b_base64(digits[:whole], strict_mode=True))
                rest = digits[whole:]
            data.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
        except ValueError:
            raise ValueError("its data is not valid base64") from None
        return data.getvalue()
