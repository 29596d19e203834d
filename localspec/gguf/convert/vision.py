"""The vision tower of a Qwen3.5 checkpoint, as llama.cpp's mmproj file has it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic_core import core_schema as cs

from localspec.files.validation import number
from localspec.gguf.convert.parts import Network, Shape
from localspec.gguf.convert.plan import PlannedTensor, Weights
from localspec.gguf.convert.settings import Keys, Settings, damaged, unsupported

STORED_PREFIX = "model.visual."
_FRAMES, _CHANNELS = 2, 3
_BY_CHANNEL = cs.list_schema(number(0, 1), min_length=_CHANNELS, max_length=_CHANNELS)


@dataclass(frozen=True)
class Tower:
    layers: int
    width: int
    hidden: int
    heads: int
    output_width: int
    patch_size: int = 16
    merge_size: int = 2
    table_side: int = 48

    architecture = "clip"

    def keys(self) -> Keys:
        """Without the architecture's prefix."""
        vision = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": 1e-6,
            "patch_size": self.patch_size,
            "spatial_merge_size": self.merge_size,
            "image_size": self.table_side * self.patch_size,
            "projection_dim": self.output_width,
            "image_mean": [0.5] * _CHANNELS,
            "image_std": [0.5] * _CHANNELS,
            "is_deepstack_layers": [False] * self.layers,
        }
        keys = {"has_vision_encoder": True, "projector_type": "qwen3vl_merger", "use_gelu": True}
        return keys | {f"vision.{key}": value for key, value in vision.items()}

    def table(self) -> dict[str, tuple[str, Shape]]:
        """GGUF name: (the checkpoint's name, shape), of all but the patch kernels."""
        width, merged = self.width, self.width * self.merge_size**2
        layer = {
            "ln1": ("norm1", (width,)),
            "attn_qkv": ("attn.qkv", (3 * width, width)),
            "attn_out": ("attn.proj", (width, width)),
            "ln2": ("norm2", (width,)),
            "ffn_up": ("mlp.linear_fc1", (self.hidden, width)),
            "ffn_down": ("mlp.linear_fc2", (width, self.hidden)),
        }
        biased: dict[str, tuple[str, Shape]] = {
            f"v.blk.{index}.{name}": (f"blocks.{index}.{stored}", shape)
            for index in range(self.layers)
            for name, (stored, shape) in layer.items()
        }
        biased["v.post_ln"] = "merger.norm", (width,)
        biased["mm.0"] = "merger.linear_fc1", (merged, merged)
        biased["mm.2"] = "merger.linear_fc2", (self.output_width, merged)
        table: dict[str, tuple[str, Shape]] = {
            "v.patch_embd.bias": ("patch_embed.proj.bias", (width,)),
            "v.position_embd.weight": ("pos_embed.weight", (self.table_side**2, width)),
        }
        for name, (stored, shape) in biased.items():
            table |= {f"{name}.weight": (f"{stored}.weight", shape), f"{name}.bias": (f"{stored}.bias", shape[:1])}
        return table

    def kernel_shapes(self) -> dict[str, Shape]:
        shape = self.width, _CHANNELS, self.patch_size, self.patch_size
        return {"v.patch_embd.weight": shape, "v.patch_embd.weight.1": shape}

    def shapes(self) -> dict[str, Shape]:
        return self.kernel_shapes() | {name: shape for name, (_, shape) in self.table().items()}


def has_tower(weights: Weights) -> bool:
    """Fine-tunes often keep the settings of a tower whose tensors they have dropped."""
    return f"{STORED_PREFIX}pos_embed.weight" in weights


def convert_tower(checkpoint: Path, weights: Weights) -> Network:
    tower = _read_tower(Settings.load(checkpoint / "config.json").section("vision_config"))
    processor, keys = Settings.load(checkpoint / "preprocessor_config.json", optional=True), tower.keys()
    for name in ("image_mean", "image_std"):
        keys[f"vision.{name}"] = [*map(float, processor.validated(name, _BY_CHANNEL, keys[f"vision.{name}"]))]
    size = tower.patch_size
    kernels = weights.take(f"{STORED_PREFIX}patch_embed.proj.weight", "", (tower.width, _CHANNELS, _FRAMES, size, size))

    def kernel(frame: int, name: str, shape: Shape) -> PlannedTensor:
        return replace(kernels.mapped(lambda both: both[:, :, frame], shape), name=name, keep_f32=True)

    tensors = [kernel(frame, *named) for frame, named in enumerate(tower.kernel_shapes().items())]
    for name, (stored, shape) in tower.table().items():
        tensors.append(replace(weights.take(STORED_PREFIX + stored, name, shape), keep_f32="_embd" in name))
    weights.require_all_taken(STORED_PREFIX)
    return Network(tower.architecture, keys, tensors)


def _read_tower(config: Settings) -> Tower:
    if (activation := config.get("hidden_act", str, "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise unsupported(config.path, f"the activation {activation!r} in its vision tower")
    if (side := math.isqrt(entries := config.size("num_position_embeddings"))) ** 2 != entries:
        raise damaged(config.path, f"its vision tower's {entries} position embeddings make no square")
    sizes = ("hidden_size", "intermediate_size", "num_heads", "out_hidden_size", "patch_size", "spatial_merge_size")
    width, hidden, heads, output_width, patch_size, merge_size = map(config.size, sizes)
    return Tower(config.size("depth", most=1024), width, hidden, heads, output_width, patch_size, merge_size, side)
