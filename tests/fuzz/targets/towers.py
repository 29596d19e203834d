"""Vision towers of odd shapes, with odd keys, on an image of any shape."""

from contextlib import closing, contextmanager

import numpy as np
from gguf import GGMLQuantizationType as Type

from fuzz.mutation import Choices
from localspec.backends.cpu.device import CpuDevice
from localspec.cache.images import PromptImage
from localspec.engine.images.encoder import ImageEncoder
from localspec.engine.images.programs import TowerPrograms
from localspec.gguf.convert.vision import Tower
from localspec.gguf.reader import open_gguf
from localspec.gguf.writer import padding, write_header
from localspec.models.vision import VisionTower

_ODD_VALUES = (0, 1, 3, 2**32 - 1, 0.0, 1e38, -1.0, float("nan"), "", True, [1], [0.5] * 4, ["a"], [1e-30] * 3)


def seeds():
    return [b""]


def try_tower(folder, new_device, data):
    choices, rng = Choices(data), np.random.default_rng(0)
    heads, size = choices.pick(2, 1, 3, 5), choices.pick(8, 72, 4, 12, 16, 40, 256, 6, 260)
    heads = min(heads, 2 if size > 72 else 5)  # or the merger alone has 500 MB, and is slow enough to pass for a hang
    sizes = choices.pick(24, 8, 200, 64, 9), heads, choices.pick(32, 8, 70), choices.pick(4, 16, 8, 2)
    tower = Tower(choices.pick(1, 2), heads * size, *sizes, choices.pick(2, 1, 3), choices.pick(3, 1, 2, 48))
    keys = {f"clip.{key}": value for key, value in tower.keys().items()}
    if choices.one_in(4):
        keys[choices.pick(*keys)] = choices.pick(*_ODD_VALUES)
    (path := folder / "mmproj.gguf").unlink(missing_ok=True)
    write_header(path, "clip", keys, [(name, shape, Type.F32) for name, shape in tower.shapes().items()])
    with path.open("ab") as file:
        for shape in tower.shapes().values():
            file.write(padding(file.tell()) + (0.1 * rng.standard_normal(shape, np.float32)).tobytes())
    model = VisionTower(open_gguf(path), tower.output_width)
    height, width = choices.pick(2, 1, 5), choices.pick(3, 1, 14)
    programs = TowerPrograms(model, height * width + choices.pick(0, 1, 70), choices.pick(128, 7, 33))
    pixels = rng.integers(256, size=(height * model.token_size, width * model.token_size, 3), dtype=np.uint8)
    with closing(new_device()) as device:
        device.load_programs(programs.all)
        list(ImageEncoder(device, programs).encoding(image := PromptImage(1, 1, height, width, b"", lambda: pixels)))
    assert image.embeddings.shape == (height * width, tower.output_width)
    return image.embeddings


@contextmanager
def target(folder):
    yield lambda data: try_tower(folder, lambda: CpuDevice.for_instruction_set(None, 1), data)
