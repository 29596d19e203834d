"""Writes the trained modules as F32 GGUF files."""

import re
from pathlib import Path

import gguf
from torch import Tensor, nn

from . import ablations, dflash, hybrid, layers
from .training import Models
from .vocabulary import MASK_TOKEN, add_tokenizer

CONTEXT_LENGTH = 32768  # far past the texts of training, so that prompts of an agent's size fit
_SHARED_KEYS = {
    "context_length": CONTEXT_LENGTH,
    "embedding_length": layers.WIDTH,
    "feed_forward_length": layers.FEED_FORWARD_WIDTH,
    "attention.head_count": layers.HEADS,
    "attention.head_count_kv": layers.KEY_VALUE_HEADS,
    "attention.key_length": layers.HEAD_SIZE,
    "attention.value_length": layers.HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": layers.EPSILON,
    "rope.freq_base": layers.ROPE_BASE,
}
_TARGET_KEYS = _SHARED_KEYS | {
    "block_count": hybrid.LAYER_COUNT,
    "full_attention_interval": hybrid.FULL_ATTENTION_INTERVAL,
    "rope.dimension_count": hybrid.ROPE_DIMENSIONS,
    "rope.dimension_sections": [3, 3, 2, 0],  # shares out the rotated pairs, as the real [11, 11, 10, 0] does
    "ssm.group_count": hybrid.DELTA_KEY_HEADS,
    "ssm.time_step_rank": hybrid.DELTA_VALUE_HEADS,
    "ssm.state_size": layers.HEAD_SIZE,
    "ssm.inner_size": hybrid.DELTA_VALUE_HEADS * layers.HEAD_SIZE,
    "ssm.conv_kernel": hybrid.CONVOLUTION_TAPS,
}
_MTP_KEYS = _TARGET_KEYS | {"block_count": hybrid.LAYER_COUNT + 1, "nextn_predict_layers": 1}
_DFLASH2_KEYS = {
    "conv_kernel_size": dflash.CONVOLUTION_TAPS,
    "conv_group_size": dflash.CONVOLUTION_GROUP_SIZE,
    "selector_rank": dflash.SELECTOR_RANK,
    "selector_top_k": dflash.SELECTOR_TOP_K,
}


def write_all(models: Models, folder: Path) -> None:
    trunk, head = _tensors(models.target), _mtp_tensors(models.mtp)
    outer = {name: tensor for name, tensor in trunk.items() if not name.startswith("blk.")}
    for name, keys, tensors in [
        ("target", _TARGET_KEYS, trunk),
        ("target_with_mtp", _MTP_KEYS, trunk | head),
        ("mtp_side", _MTP_KEYS, outer | head),
        ("mtp_side_shared", _MTP_KEYS | {"nextn_shared_target_tensors": True}, head),
        ("mtp_zeroed_hidden", _MTP_KEYS, trunk | _mtp_tensors(ablations.zeroed_hidden(models.mtp))),
        ("mtp_swapped_halves", _MTP_KEYS, trunk | _mtp_tensors(ablations.swapped_halves(models.mtp))),
    ]:
        _write(folder / f"{name}.gguf", "qwen35", keys, tensors)
    for name, drafter in [
        ("dflash1", models.dflash1),
        ("dflash2", models.dflash2),
        ("dflash2_zeroed_features", ablations.zeroed_features(models.dflash2)),
    ]:
        _write(folder / f"{name}.gguf", "dflash", _dflash_keys(drafter.layout), _tensors(drafter))


def _dflash_keys(layout: dflash.Layout) -> dict[str, object]:
    keys = _SHARED_KEYS | {
        "block_count": len(layout.windowed),
        "block_size": dflash.BLOCK_SIZE,
        "target_layers": list(layout.target_layers),
        "attention.sliding_window": dflash.SLIDING_WINDOW,
        "attention.sliding_window_pattern": list(layout.windowed),
        "attention.causal": False,
    }
    return keys | _DFLASH2_KEYS if layout.version == 2 else keys


def _tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """GGUF names are flatter than the modules: `mixer.attn_q` is `attn_q`, and `ffn_conv.base` is `ffn_conv_base`."""
    return {
        prefix + re.sub(r"(_conv|selector)\.", r"\1_", re.sub(r"(mixer|feed_forward)\.", "", name)): tensor
        for name, tensor in module.state_dict().items()
    }


def _mtp_tensors(head: hybrid.MtpHead) -> dict[str, Tensor]:
    return _tensors(head, f"blk.{hybrid.LAYER_COUNT}.")


def _write(path: Path, architecture: str, keys: dict[str, object], tensors: dict[str, Tensor]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    add_tokenizer(writer)
    if architecture == "dflash":
        writer.add_mask_token_id(MASK_TOKEN)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
