"""Image files as people have them, decoded by Pillow to what a viewer shows."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from localspec.errors import ImageError

MAX_PIXELS = 8192 * 8192
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
_TOO_LARGE = f"It has more than {MAX_PIXELS:,} pixels. Scale it down."

warnings.filterwarnings("ignore", module=r"PIL\.")  # of damaged EXIF data, and of sizes that are refused here anyway


class ImageHeader(NamedTuple):
    media_type: str
    width: int  # as stored, before any EXIF rotation
    height: int


def read_header(data: bytes) -> ImageHeader:
    """It decodes no pixel, so a file that passes may yet be damaged."""
    with _opened(data) as image:
        return ImageHeader(_MEDIA_TYPES.get(image.format or "", "image/jpeg"), *image.size)  # a camera's MPO is a JPEG


def decode_image(data: bytes) -> Image.Image:
    """In 8-bit RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(data) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES))
        if image.width * image.height > MAX_PIXELS:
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
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, page = image if image.mode == "RGBA" else image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
