"""Files as cameras, editors and screenshot tools save them give the pixels that a viewer shows."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.vision_models import picture

from localspec.conversations.images import media_type
from localspec.errors import ImageError
from localspec.files.images import MAX_PIXELS, decode_image, stored_size

pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL\.")  # as localspec does

ORIGINAL = Image.open(io.BytesIO(picture(48, 30))).convert("RGB")
PIXELS, GREYS = np.asarray(ORIGINAL), np.asarray(ORIGINAL.convert("L"))
LEFT = np.broadcast_to(np.arange(48) < 20, (30, 48))
EXACT = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
EXACT["MPO"] = EXACT["JPEG"]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **EXACT.get(kind, {}) | options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows, **chunks):
    """Pillow writes no 16-bit colour."""
    parts = {"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0), **chunks}
    parts |= {"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    framed = (name.encode() + data for name, data in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in framed
    )


def assert_shows(data, expected, within=0):
    image, expected = decode_image(data), np.atleast_3d(expected)
    assert image.mode == "RGB" and image.size == expected.shape[1::-1]
    assert np.abs(np.asarray(image, int) - expected).max() <= within


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_each_format_is_known_by_its_content(kind):
    image = ORIGINAL.quantize(200).convert("RGB")
    data = saved(image, kind)
    assert (media_type(data), *stored_size(data)) == (f"image/{kind.lower()}", 48, 30)
    assert_shows(data, np.asarray(image), within=4 * (kind == "JPEG"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            [
                PIXELS,
                PIXELS[:, ::-1],
                PIXELS[::-1, ::-1],
                PIXELS[::-1],
                PIXELS.swapaxes(0, 1),
                np.rot90(PIXELS),
                PIXELS[::-1, ::-1].swapaxes(0, 1),
                np.rot90(PIXELS, -1),
            ],
            1,
        )
    ),
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_exif_turns_an_image_upright(kind, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    assert_shows(saved(Image.fromarray(stored), kind, exif=exif), PIXELS, within=4 * (kind == "JPEG"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0II*\0\x08\0\0\0\x09\0"]
)
def test_damaged_exif_data_does_not_spoil_a_sound_image(kind, exif):
    assert_shows(saved(ORIGINAL, kind, exif=exif), PIXELS, within=4 * (kind == "JPEG"))


def test_a_photo_is_turned_whatever_else_its_exif_data_holds():
    """A resolution as text, which Pillow reads and cannot write back."""
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert_shows(saved(Image.fromarray(np.rot90(PIXELS)), "JPEG", exif=exif), PIXELS, within=4)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")])
def test_what_is_transparent_lies_on_white(mode, kind):
    image, colours = ORIGINAL.convert(mode), PIXELS if mode == "RGBA" else GREYS[..., None]
    image.putalpha(Image.fromarray(alpha := np.broadcast_to(np.linspace(0, 255, 48), (30, 48)).astype(np.uint8)))
    assert_shows(saved(image, kind), 255 - (255 - colours) * (alpha[..., None] / 255), within=1)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palettes_transparent_entry_is_white(kind):
    image = Image.fromarray(LEFT.astype(np.uint8))
    image.putpalette([200, 0, 0, 0, 0, 0])
    assert_shows(saved(image, kind, transparency=1), np.where(LEFT[..., None], 255, [200, 0, 0]))


def test_a_transparent_colour_is_white_at_any_depth():
    assert_shows(saved(Image.fromarray(np.uint8(7 + 9 * LEFT)), "PNG", transparency=16), np.where(LEFT, 255, 7))
    rows = [row.tobytes() for row in np.where(LEFT, 0x1234, 0x1235).astype(">u2")]
    assert_shows(png(48, 30, 16, 0, rows, tRNS=b"\x12\x34"), np.where(LEFT, 255, 0x12))


@pytest.mark.parametrize(("colour_type", "values"), [(0, GREYS), (2, PIXELS), (4, GREYS), (6, PIXELS)])
def test_16_bits_are_scaled_and_not_clipped(colour_type, values):
    channels = np.dstack([values, np.full((30, 48), 255)]) if colour_type & 4 else values
    assert_shows(
        png(48, 30, 16, colour_type, [(257 * row.astype(int)).astype(">u2").tobytes() for row in channels]), values
    )


def test_grey_and_single_bits():
    assert_shows(saved(ORIGINAL.convert("L"), "JPEG"), GREYS, within=2)
    assert_shows(saved(Image.fromarray(LEFT), "PNG"), 255 * LEFT)


def cmyk_profile():
    """The least that lcms takes: a table in which no ink gives white, all four black, and any one a mid grey."""
    corners = [({0: 0xFF00, 15: 0}.get(corner, 0x8000), 0x8000, 0x8000) for corner in range(16)]
    identity = struct.pack(">9i", *(0x10000 * (at % 4 == 0) for at in range(9)))
    values = [2, 2, *[0, 0xFFFF] * 4, *np.ravel(corners), *[0, 0xFFFF] * 3]
    table = b"mft2" + bytes(4) + bytes([4, 3, 2, 0]) + identity + struct.pack(f">{len(values)}H", *values)
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"scnrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_goes_through_its_profile_if_it_has_a_sound_one():
    assert_shows(saved(ORIGINAL.convert("CMYK"), "JPEG"), PIXELS, within=4)
    assert_shows(saved(ORIGINAL.convert("CMYK"), "JPEG", icc_profile=b"no profile"), PIXELS, within=4)
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert_shows(saved(cyan, "JPEG", icc_profile=cmyk_profile()), np.full((8, 8), 119), within=3)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    first = ORIGINAL.quantize(200).convert("RGB")
    data = saved(
        first,
        kind,
        save_all=True,
        append_images=[ImageOps.invert(first)],
    )
    assert_shows(data, np.asarray(first), within=4 * (kind == "MPO"))
    assert media_type(data) == f"image/{kind.lower().replace('mpo', 'jpeg')}"


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_off_is_refused(kind):
    data = saved(ORIGINAL, kind)
    for length in (0, 3, 20, len(data) // 2, len(data) - 40):
        with pytest.raises(ImageError, match="damaged"):
            decode_image(data[:length])


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS", "PDF"])
def test_another_format_is_refused_by_naming_the_four(kind):
    with pytest.raises(ImageError, match="PNG, JPEG, WebP or GIF"):
        decode_image(saved(ORIGINAL, kind))


@pytest.mark.parametrize("size", [(8192, 8193), (10_000, 10_000), (2**31 - 1, 2**31 - 1), (65_536, 1)])
def test_too_many_pixels_are_refused_from_the_header(size):
    with pytest.raises(ImageError, match=f"{MAX_PIXELS:,} pixels"):
        stored_size(png(*size, 8, 6, [b""]))


def test_a_bomb_and_a_large_stump_are_refused_in_little_memory():
    script = """
import sys
from localspec.bench.footprint import peak_resident_bytes, reset_peak
from localspec.files.images import ImageError, decode_image
data, before = sys.stdin.buffer.read(), reset_peak()
try:
    decode_image(data)
except ImageError:
    print(peak_resident_bytes() - before)
"""
    bomb, stump = png(20_000, 20_000, 1, 0, [bytes(2500)] * 20_000), png(8192, 8192, 8, 6, [bytes(4 * 8192)] * 9)[:-60]
    for data in (bomb, stump):
        done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=True)
        assert int(done.stdout) < 16 << 20 and not done.stderr
