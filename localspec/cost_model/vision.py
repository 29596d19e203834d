"""The 27B's vision tower on one image: the passes that the encoder would queue, priced."""

from dataclasses import dataclass
from pathlib import Path

from localspec.backends.gpu.device import for_rows
from localspec.backends.gpu.layout import Layout, StreamedLayout
from localspec.backends.gpu.variants import Variants
from localspec.cost_model.pricing import Range, price
from localspec.cost_model.rates import FAVOURABLE, UNFAVOURABLE
from localspec.cost_model.synthetic_models import synthetic_model
from localspec.cost_model.workloads import Projection, host_seconds
from localspec.engine.images.encoder import QUEUED_PASSES
from localspec.engine.images.programs import TowerPrograms
from localspec.engine.loading.vision import CARD_ROWS, MOST_IMAGE_TOKENS
from localspec.gguf.reader import open_gguf
from localspec.models.vision import VisionTower

TOWER, SIDE = "mmproj-F16", 32  # the side, in tokens, of the image that has a target
_HOST_A_PATCH = Range(2e-6, 6e-6)  # Python's normalising, staging and joining of rows, around the passes: assumed


@dataclass(frozen=True)
class Encoding:
    resident: Projection
    streaming: Range  # the seconds that the weights add if they cross the bus, which no launch overlaps


class Tower:
    """With the default limit on an image, on an untuned card."""

    def __init__(self, folder: Path) -> None:
        file = open_gguf(synthetic_model(folder, TOWER))
        tower = VisionTower(file, file.metadata.integer("clip.vision.projection_dim"))
        self._programs = programs = TowerPrograms(tower, MOST_IMAGE_TOKENS, CARD_ROWS)
        self._layout, streamed = Layout(programs.all, Variants()), StreamedLayout(programs.all, Variants())
        self.resident_bytes, self.streamed_bytes = (each.usage().total_bytes for each in (self._layout, streamed))
        self._weight_bytes = sum(pool.size_bytes for pool in streamed.weights_of.values())

    def encode(self, height: int, width: int) -> Encoding:
        """Of so many tokens. Its patches go to the card in fp32, and its embeddings come back."""
        programs, tower, passes = self._programs, self._programs.tower, list(self._programs.passes(height, width))
        launches = [
            launch
            for program, batch in passes
            for launch in price(for_rows(self._layout.calls[program], batch.rows), program.limits, batch)
        ]
        patches, waits = height * width * tower.merge_size**2, sum(each is programs.merge for each, _ in passes)
        copied = 4 * (patches * tower.patch_values + height * width * tower.output_width)
        host = host_seconds(len(passes), waits + len(passes) // QUEUED_PASSES) + _HOST_A_PATCH * patches
        return Encoding(Projection(launches, [], host + _on_the_bus(copied)), _on_the_bus(self._weight_bytes))


def _on_the_bus(size: int) -> Range:
    return size / Range(FAVOURABLE.bus, UNFAVOURABLE.bus)
