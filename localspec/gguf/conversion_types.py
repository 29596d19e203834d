"""The weight types that a checkpoint can be converted to. Cheap to import, unlike the converter."""

from localspec.errors import LocalspecError

CONVERSION_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0")

# Recorded in each converted file, and in the path of those that localspec keeps. Raise it only when
# files converted earlier are wrong: they are then converted again.
CONVERSION_VERSION = 1


def conversion_type(name: str) -> str:
    """The usual spelling of a type named in any letter case."""
    if name.upper() not in CONVERSION_TYPES:
        raise LocalspecError(
            f"A checkpoint cannot be converted to {name!r}. "
            f"Choose one of {', '.join(CONVERSION_TYPES)}, or make other types from F16 with llama-quantize."
        )
    return name.upper()
