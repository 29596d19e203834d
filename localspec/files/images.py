"""Image files as people have them, decoded by Pillow to what a viewer shows."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from localspec.errors import ImageError

MAX_PIXELS, MAX_SIDE = 8192 * 8192, 65535  # scaling takes memory for each pixel of a side too
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"It has more than {MAX_PIXELS:,} pixels, or a side of more than {MAX_SIDE:,}. Scale it down."
# By EXIF orientation. ImageOps.exif_transpose would also write the other tags back, and fails on many a camera's.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", module=r"PIL\.")  # of damaged EXIF data, and of sizes that are refused here anyway


def stored_size(data: bytes) -> tuple[int, int]:
    """Its width and height before any EXIF rotation. It decodes no pixel, so a file that passes may yet be damaged."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    """In 8-bit RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(data) as image:
        image.load()
        turn = None
        with suppress(SyntaxError, struct.error):  # as a viewer does, with EXIF data that is damaged
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        return _in_rgb(image) if turn is None else _in_rgb(image).transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise ImageError(_TOO_LARGE)
        yield image
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError("It is no PNG, JPEG, WebP or GIF file, or is damaged. Save it as one of those.") from None
    except (ImageError, MemoryError):
        raise
    except Exception:  # Pillow's parsers raise many classes
        raise ImageError("It is damaged or cut off. Save it again.") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # grey. Pillow would clip it, where it scales 16-bit colour
        values, clear = np.asarray(image), image.info.get("transparency", -1)
        image = Image.fromarray(np.where(values == clear, 255, values >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):  # inks mean little without it
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, page = image if image.mode == "RGBA" else image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
