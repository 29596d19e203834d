"""Small ParoQuant checkpoints, each with the dense checkpoint that it stands for."""

import json
import re
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from support.tiny_models import make_checkpoint

_QUANTIZED = re.compile(r"(.*\.layers\.\d+\..*(?:_proj|in_proj_qkv|in_proj_z))\.weight")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj")
_NIBBLE_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)


def _packed(values):
    """[rows, outputs] of 0 to 15, as AWQ's words."""
    words = sum(values[:, output::8].astype(np.uint32) << 4 * m for m, output in enumerate(_NIBBLE_OUTPUTS))
    return np.ascontiguousarray(words).view(np.int32)


def _random_rotation(rng, inputs, rounds):
    pairs = rng.permuted(np.tile(np.arange(128, dtype=np.int16), (rounds, inputs // 128, 1)), axis=2)
    return {
        "pairs": pairs.reshape(rounds, inputs),
        "theta": rng.uniform(-1.5, 1.5, (rounds, inputs // 2)).astype(np.float16),
        "channel_scales": rng.uniform(0.5, 2, (1, inputs)).astype(np.float16),
    }


def _as_matrix(pairs, theta, channel_scales):
    """T, such that the rotated input is T x."""
    matrix = np.diag(channel_scales[0].astype(np.float64))
    groups = np.arange(0, len(matrix), 128).repeat(64)
    for columns, angles in zip(pairs, theta.astype(np.float64), strict=True):
        i, j, cos, sin = groups + columns[::2], groups + columns[1::2], np.cos(angles)[:, None], np.sin(angles)[:, None]
        matrix[i], matrix[j] = matrix[i] * cos + matrix[j] * sin, matrix[j] * cos - matrix[i] * sin
    return matrix


def make_paro_checkpoint(folder, family, rounds=8, **config):
    """Returns the quantized checkpoint's folder, and the dense one's."""
    dense_folder, rng = make_checkpoint(folder / "dense", family, **config), np.random.default_rng(0)
    dense = {name: tensor.copy() for name, tensor in load_file(dense_folder / "model.safetensors").items()}
    quantized, transforms = dict(dense), {}
    for name, stem in ((match[0], match[1]) for match in map(_QUANTIZED.fullmatch, sorted(dense)) if match):
        (outputs, inputs), prefix = quantized.pop(name).shape, f"{stem}."
        if expert := _EXPERT.fullmatch(stem):
            prefix = f"{expert[1]}.{'down' if expert[2] == 'down' else 'gate_up'}_weight_"
        if prefix not in transforms:
            rotation = _random_rotation(rng, inputs, rounds)
            quantized |= {prefix + suffix: tensor for suffix, tensor in rotation.items()}
            transforms[prefix] = _as_matrix(**rotation)
        groups = (dense[name] @ np.linalg.inv(transforms[prefix])).T.reshape(-1, 128, outputs)
        scales = (np.ptp(groups, axis=1, keepdims=True) / 15).astype(np.float16)
        zeros = np.round(-groups.min(1, keepdims=True) / scales).clip(0, 15)
        codes = (np.round(groups / scales) + zeros).clip(0, 15)
        quantized[f"{stem}.qweight"] = _packed(codes.reshape(inputs, outputs))
        quantized[f"{stem}.qzeros"], quantized[f"{stem}.scales"] = _packed(zeros[:, 0]), scales[:, 0].copy()
        dense[name] = (((codes - zeros) * scales).reshape(inputs, outputs).T @ transforms[prefix]).astype(np.float32)
    assert transforms
    save_file(dense, dense_folder / "model.safetensors", {"format": "pt"})
    shutil.copytree(dense_folder, paro := folder / "paro")
    save_file(quantized, paro / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "paroquant", "bits": 4, "group_size": 128, "krot": rounds}
    config = json.loads((paro / "config.json").read_text()) | {"quantization_config": settings}
    (paro / "config.json").write_text(json.dumps(config))
    return paro, dense_folder
