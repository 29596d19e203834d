"""A vision tower's recorded programs, and the passes that take one image through them. Recording needs no device."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from localspec.models.vision import CHANNELS, VisionLayer, VisionTower
from localspec.program.batch import Batch, Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Buffer, Ring, Rope
from localspec.program.recorder import PassKind, Program, Recorder, record
from localspec.program.step_buffers import StepBuffers


class TowerPrograms:
    """An image goes through a layer at a time, in passes of `rows` patches, so other work can come between any two.

    Only the residual stream and one layer's keys and values are kept for every patch.
    """

    def __init__(self, tower: VisionTower, most_tokens: int, rows: int, cache_type: str = "f16") -> None:
        fold = tower.merge_size**2
        patches, state = most_tokens * fold, StepBuffers(1, 1)
        self.tower, rows = tower, min(rows, patches)
        self._patches, self._points = Ring.of("patches", rows, tower.patch_values), Ring.of("points", rows, 2)
        self.output = Ring.of("image embeddings", -(-rows // fold), tower.output_width)
        stream = Ring.of("patches' residual stream", patches, tower.width)
        angles = Ring.of("patches' RoPE angles", patches, tower.width // tower.heads)
        cache = CacheLayout(patches, cache_type, cache_type).add_layer(tower.heads, tower.cached_head_size)

        def embed(p: Recorder) -> None:
            p.save_hidden(tower.embed(p, p.load_hidden(self._patches), p.load_hidden(self._points)), stream)
            p.save_hidden(tower.rope_angles(p), angles)

        def write_kv(layer: VisionLayer, p: Recorder) -> None:
            layer.write_kv(p, p.load_hidden(stream), cache, Rope(p.load_hidden(angles), neighbours=False))

        def update(layer: VisionLayer, p: Recorder) -> None:
            x = layer(p, p.load_hidden(stream), cache, Rope(p.load_hidden(angles), neighbours=False))
            p.save_hidden(tower.norm(p, x) if layer is tower.layers[-1] else x, stream)

        def merge(p: Recorder) -> None:
            p.save_hidden(tower.merge(p, p.load_hidden(Ring(stream.buffer, fold))), self.output)

        def recorded(function: Callable[[Recorder], None], rows: int = rows) -> Program:
            return record(state, rows, function, PassKind.PREFILL)

        self.embed, self.merge = recorded(embed), recorded(merge, self.output.rows)
        self._layers = [recorded(partial(half, layer)) for layer in tower.layers for half in (write_kv, update)]
        self.all = [self.embed, *self._layers, self.merge]

    def passes(self, height: int, width: int) -> Iterator[tuple[Program, Batch]]:
        """For an image of so many tokens. Each of `embed` takes its `inputs`, and each of `merge` fills `output`."""
        side = self.tower.merge_size
        # Patches come token by token, and row by row within each.
        token_y, token_x, y, x = np.indices((height, width, side, side)).reshape(4, -1)
        grid = np.stack([0 * y, side * token_y + y, side * token_x + x], axis=1)
        chunks = [
            Batch(Span(start, count, ahead=len(grid) - start - count, grid=grid[start : start + count]))
            for start, count in _cut(len(grid), self.embed.max_rows)
        ]
        yield from ((program, chunk) for program in self.all[:-1] for chunk in chunks)
        yield from ((self.merge, Batch(Span(*each))) for each in _cut(height * width, self.merge.max_rows))

    def inputs(self, pixels: NDArray[np.uint8], batch: Batch) -> dict[Buffer, NDArray[np.floating]]:
        """`pixels` is [y, x, channel]."""
        tower, size, places = self.tower, self.tower.patch_size, batch.spans[0].rope_positions()[:, 1:]
        sides = np.array(pixels.shape[:2]) // size
        tiles = pixels.reshape(sides[0], size, sides[1], size, CHANNELS).transpose(0, 2, 4, 1, 3)
        patches = tiles[places[:, 0], places[:, 1]].reshape(len(places), CHANNELS, -1) / np.float32(255)
        patches -= tower.mean[:, None]
        patches /= tower.deviation[:, None]
        points = places * (tower.table_side - 1) / np.maximum(sides - 1, 1)  # with the corners aligned
        return {self._patches.buffer: patches.reshape(len(places), -1), self._points.buffer: points}


def _cut(total: int, most: int) -> list[tuple[int, int]]:
    return [(start, min(most, total - start)) for start in range(0, total, most)]
