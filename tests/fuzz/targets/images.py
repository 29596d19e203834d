"""An image file, through to its pixels. Whatever Pillow makes of it, it is an image of whole tokens or a refusal."""

from contextlib import contextmanager

from support.vision_models import picture

from localspec.engine.images.preprocessing import Preprocessor


def seeds():
    return [picture(21, 9, kind=kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]


@contextmanager
def target(folder):
    def run(data):
        preprocessor = Preprocessor(32, 2, 16)
        tokens, scaled = preprocessor.tokens(data), preprocessor.scaled(data)
        assert scaled.pixels().shape == (32 * scaled.height, 32 * scaled.width, 3)
        assert scaled.height * scaled.width == tokens <= 16

    yield run
