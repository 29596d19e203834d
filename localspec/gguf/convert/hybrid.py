"""`qwen35` and `qwen35moe`: Gated DeltaNet and attention layers, and an optional MTP head."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from localspec.gguf.convert.parts import Attention, Block, Experts, Network, Table, embedding_and_head, swiglu_table
from localspec.gguf.convert.plan import PlannedTensor, Weights
from localspec.gguf.convert.rope import convert_partial_rope
from localspec.gguf.convert.settings import Keys, Settings, damaged, unsupported
from localspec.gguf.rotations import GROUP

_MOST_LAYERS = 1 << 16
_IS_RECURRENT = {"linear_attention": True, "full_attention": False}


def convert_hybrid(config: Settings, weights: Weights, *, with_experts: bool) -> Network:
    if config.get("attention_bias", bool, False):
        raise unsupported(config.path, "attention_bias in a qwen35 model")
    weights.leave_out("model.visual.")
    prefix = "model.language_model" if "model.language_model.embed_tokens.weight" in weights else "model"
    attention, delta_net = Attention.of(config), DeltaNet.of(config)
    hidden = config.size("shared_expert_intermediate_size" if with_experts else "intermediate_size")
    experts = Experts.of(config) if with_experts else None
    norms: Table = {
        "attn_norm": ("input_layernorm", (attention.width,)),
        "post_attention_norm": ("post_attention_layernorm", (attention.width,)),
    }

    def layer(block: Block, recurrent: bool) -> list[PlannedTensor]:
        mixer = delta_net.take(block) if recurrent else block.take_weights(attention.table(head_norms=True, gated=True))
        tensors = block.take_weights(norms) + mixer
        if experts:
            return tensors + experts.take(block) + _shared_expert(block, attention.width, hidden)
        return tensors + block.take_weights(swiglu_table(attention.width, hidden))

    rope_keys, tensors = convert_partial_rope(config, attention.head_size)
    keys = rope_keys | delta_net.keys()
    if experts:
        keys |= experts.keys()
    keys["expert_shared_feed_forward_length" if experts else "feed_forward_length"] = hidden
    tensors += embedding_and_head(config, weights, prefix)
    recurrent_layers = _recurrent_layers(config)
    depth = len(recurrent_layers)
    for index, recurrent in enumerate(recurrent_layers):
        tensors += layer(Block(weights, f"{prefix}.layers.{index}", index), recurrent)
    # Fine-tuned checkpoints often lose the head and keep its keys, so the tensors decide.
    has_mtp = "mtp.fc.weight" in weights
    if has_mtp:
        tensors += layer(Block(weights, "mtp.layers.0", depth), False)
        tensors += Block(weights, "mtp", depth).take_weights(_mtp_table(attention.width))
        keys |= {"block_count": depth + 1, "nextn_predict_layers": 1}
    keys |= _layer_kind_keys(recurrent_layers, has_mtp)
    return Network("qwen35moe" if with_experts else "qwen35", keys, [_with_plain_norm(each) for each in tensors])


def _recurrent_layers(config: Settings) -> list[bool]:
    depth = config.size("num_hidden_layers", most=_MOST_LAYERS)
    if "layer_types" not in config.values:
        return _regular_layers(depth, config.size("full_attention_interval", 4))
    kinds = [str(kind) for kind in config.get("layer_types", list)]
    if unknown := set(kinds) - _IS_RECURRENT.keys():
        raise unsupported(config.path, f"the layer type {min(unknown)!r}")
    if len(kinds) != depth:
        raise damaged(config.path, f"it has {len(kinds)} layer_types for {depth} layers")
    return [_IS_RECURRENT[kind] for kind in kinds]


def _regular_layers(depth: int, interval: int) -> list[bool]:
    return [(index + 1) % interval != 0 for index in range(depth)]


def _layer_kind_keys(recurrent_layers: list[bool], has_mtp: bool) -> Keys:
    interval = [*recurrent_layers, False].index(False) + 1
    if recurrent_layers == _regular_layers(len(recurrent_layers), interval):
        return {"full_attention_interval": interval}
    return {"attention.recurrent_layers": recurrent_layers + [False] * has_mtp}


def _mtp_table(width: int) -> Table:
    return {
        "nextn.eh_proj": ("fc", (width, 2 * width)),
        "nextn.enorm": ("pre_fc_norm_embedding", (width,)),
        "nextn.hnorm": ("pre_fc_norm_hidden", (width,)),
        "nextn.shared_head_norm": ("norm", (width,)),
    }


def _with_plain_norm(tensor: PlannedTensor) -> PlannedTensor:
    """The checkpoint's RMSNorms multiply by 1 + weight, except DeltaNet's own."""
    if tensor.name.endswith("norm.weight") and not tensor.name.endswith("ssm_norm.weight"):
        return tensor.mapped(lambda weight: weight + np.float32(1))
    return tensor


def _shared_expert(block: Block, width: int, hidden: int) -> list[PlannedTensor]:
    gate = block.take("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (1, width))
    gate_vector = PlannedTensor(gate.name, (width,), lambda start, stop: gate.read(0, 1)[0, start:stop])
    return [*block.take_weights(swiglu_table(width, hidden, "mlp.shared_expert", "_shexp")), gate_vector]


@dataclass(frozen=True)
class DeltaNet:
    width: int
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @classmethod
    def of(cls, config: Settings) -> Self:
        key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
        if value_heads % key_heads:
            raise damaged(config.path, f"it has {value_heads} linear value heads on {key_heads} key heads")
        if (head_size := config.size("linear_key_head_dim")) != config.size("linear_value_head_dim"):
            raise unsupported(config.path, "a linear_key_head_dim that differs from linear_value_head_dim")
        return cls(config.size("hidden_size"), key_heads, value_heads, head_size, config.size("linear_conv_kernel_dim"))

    def keys(self) -> Keys:
        return {
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.state_size": self.head_size,
            "ssm.inner_size": self.value_heads * self.head_size,
            "ssm.conv_kernel": self.taps,
        }

    def take(self, block: Block) -> list[PlannedTensor]:
        """Value head j reads key head j // ratio in the checkpoint, and j % key_heads in a GGUF: the heads move."""

        def take(name: str, stored_name: str, *shape: int) -> PlannedTensor:
            return block.take(name, f"linear_attn.{stored_name}", shape)

        width, heads, size = self.width, self.value_heads, self.head_size
        inner, channels = heads * size, (2 * self.key_heads + heads) * size
        qkv = take("attn_qkv.weight", "in_proj_qkv.weight", channels, width)
        convolution = take("ssm_conv1d.weight", "conv1d.weight", channels, 1, self.taps)
        convolution = replace(convolution.mapped(lambda rows: rows[:, 0], (channels, self.taps)), keep_f32=True)
        output = take("ssm_out.weight", "out_proj.weight", width, inner)
        per_head = [
            take("ssm_alpha.weight", "in_proj_a.weight", heads, width),
            take("ssm_beta.weight", "in_proj_b.weight", heads, width),
            take("ssm_a", "A_log", heads).mapped(lambda logarithms: -np.exp(logarithms)),
            take("ssm_dt.bias", "dt_bias", heads),
        ]

        value_order = np.arange(heads).reshape(self.key_heads, -1).T.ravel().tolist()
        if value_order != sorted(value_order):
            if output.codes and size % GROUP:
                raise unsupported(block.weights.folder, f"rotations that span DeltaNet heads of size {size}")
            output = output.mapped(lambda rows: rows.reshape(len(rows), heads, -1)[:, value_order].reshape(rows.shape))
            output = replace(output, rotation=tuple(each.reordered(value_order) for each in output.rotation))
        qkv_order = [*range(2 * self.key_heads), *(2 * self.key_heads + head for head in value_order)]
        return [
            qkv.reordered(qkv_order),
            take("attn_gate.weight", "in_proj_z.weight", inner, width).reordered(value_order),
            convolution.reordered(qkv_order),
            *(tensor.reordered(value_order) for tensor in per_head),
            take("ssm_norm.weight", "norm.weight", size),
            output,
        ]
