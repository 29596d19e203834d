"""Tiny models of any shape. The keys are chosen, and the tensors are made up as the family's own loader asks."""

import math
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType
from gguf import GGMLQuantizationType as Type
from support import gguf_bytes

from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_blocks
from localspec.gguf.reader import GgufFile, GgufTensor
from localspec.gguf.synthetic.vocabulary import tokenizer_keys
from localspec.models.dflash import DFlash
from localspec.models.families import FAMILIES, MTP_HEADS
from localspec.models.gemma4_assistant import Assistant
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout

TEMPLATE = (Path(__file__).parents[1] / "server/thinking_xml.jinja").read_text()
_MOST_VALUES = 1 << 19  # of a tensor
_NGRAM_ROWS = 26
_SIGNS = {"ssm_a": -1, "rope_freqs.weight": 1}
_OPTIONAL = (
    *("output.weight", "token_embd.weight", "rope_freqs.weight", ".bias", ".scale", "attn_qkv.weight"),
    *("attn_qkv_gate.weight", "ssm_beta_alpha.weight", "ffn_gate_up_exps.weight", "selector_hidden.weight"),
    *("embed_tokens.weight", "shared_head_norm.weight", "shared_head_head.weight"),
    *("attn_v.weight", "ffn_gate_inp.weight", "layer_output_scale.weight", "_down_inject.weight"),
)


def vocabulary_keys(size, *, byte_level=True):
    """A smaller vocabulary is the start of a larger one."""
    tokens = ["<unk>", "<|im_start|>", "<|im_end|>", "a", "b", "ab", "<think>", "<0x0A>", "▁", "▁a", "Ġ"]
    types = [2, 3, 3, 1, 1, 1, 4, 6, 1, 1, 1]
    keys = {"tokens": [*tokens, *map(str, range(size))][:size], "token_type": [*types, *[1] * size][:size]}
    keys |= {"bos_token_id": 1, "eos_token_id": 2, "mask_token_id": size - 1, "add_bos_token": True}
    if byte_level:
        keys |= {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}
    else:
        keys |= {"model": "llama", "scores": [float(-token) for token in range(size)]}
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<think>"
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def talking_vocabulary_keys():
    """It spells any text, and its template has thinking and tools."""
    return tokenizer_keys(600, with_mask=False) | {"tokenizer.chat_template": TEMPLATE}


def family_keys(choices, architecture, width, step=1):
    """Sizes at the kernels' limits and between their vector widths, and now and then just past a limit.

    The rows of every matrix are a multiple of `step`, if `width` is.
    """

    def row(*usual):
        return -(-choices.pick(*usual) // step) * step

    def size(*usual, past):
        return choices.pick(*past) if choices.one_in(64) else choices.pick(*usual)

    kv_heads, head_size = choices.pick(1, 2, 3), size(16, 32, 48, 96, 256, 512, past=(8, 272))
    kv_heads *= 2 if kv_heads * head_size % step else 1
    depth = choices.pick(2, 1, 3)
    keys = {
        "block_count": depth,
        "context_length": 1024,
        "embedding_length": width,
        "feed_forward_length": row(32, 1, 17, 65, 256),
        "attention.head_count": kv_heads * choices.pick(1, 2, 5, 25),
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e4,
        "rope.dimension_count": head_size if architecture == "dflash" else size(head_size, 2, 6, past=(3, 258)),
        "rope.scaling.type": choices.pick("yarn", "linear", "none"),
        "rope.scaling.factor": 2.0,
        "rope.scaling.yarn_beta_fast": 32.0,
    }
    if architecture.endswith(("moe", "4exp", "oss")) or architecture == "gemma4":
        experts = size(2, 1, 17, 512, past=(513,))
        keys |= {"expert_count": experts, "expert_used_count": min(experts, size(2, 1, 16, past=(17,)))}
        keys |= {"expert_shared_feed_forward_length": row(32, 3)}
    if architecture in MTP_HEADS:
        key_heads, state = choices.pick(1, 2), size(32, 64, 96, 128, past=(16, 160))
        heads = key_heads * choices.pick(1, 3)
        keys |= {"ssm.group_count": key_heads, "ssm.time_step_rank": heads, "ssm.state_size": state}
        keys |= {"ssm.inner_size": heads * state, "ssm.conv_kernel": size(4, 1, 2, past=(5,))}
        keys |= {"full_attention_interval": choices.pick(2, 1, 9), "block_count": depth + 1, "nextn_predict_layers": 1}
    if architecture == "qwen4exp":
        keys |= _flash_next_keys(choices, size, row, keys["rope.dimension_count"])
    if architecture.startswith("gemma4"):
        keys |= {"attention.key_length_swa": head_size, "attention.sliding_window_pattern": [True, False, True][:depth]}
        keys |= {"final_logit_softcapping": choices.pick(30.0, 0.0, 1e-3), "embedding_length_out": width}
    if architecture.startswith(("gemma4", "gpt-oss")):
        keys["attention.sliding_window"] = choices.pick(17, 1, 240, 2**31 - 1)
    keys |= {"logit_scale": 6.0, "attention.scale": 0.1} if architecture == "granitemoe" else {}
    keys |= (
        {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 5}
        if architecture == "mistral3"
        else {}
    )
    if architecture == "dflash":
        keys |= {"block_size": size(8, 2, 16, 99, past=(1,)), "target_layers": size([0], [0, 0, 0], past=([3], [-1]))}
        keys |= {"attention.sliding_window": choices.pick(0, 1, 17, 240, 2**31 - 1)}
        keys |= {"attention.causal": choices.one_in(2), "conv_kernel_size": size(2, 1, 4, past=(5,))}
        keys |= {"conv_group_size": choices.pick(width, 1), "selector_rank": size(32, 1, 33, 512, past=(513,))}
        keys |= {"selector_top_k": size(4, 1, 32, past=(33,))}
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def _flash_next_keys(choices, size, row, turned):
    block_size, longest = size(4, 2, 32, 0, past=(1, 3, 64)), size(3, 2, 8, past=(1, 9))
    heads = (longest - 1) * (each := choices.pick(2, 1))
    return {
        "hyper_connection.count": size(4, 1, 3, past=(9,)),
        "hyper_connection.low_rank": row(32, 5),
        "attention.indexer.head_count": size(2, 1, 4, past=(65,)),
        "attention.indexer.key_length": max(size(16, 48, past=(8, 272)), -(-turned // 16) * 16),
        "attention.indexer.top_k": max(1, block_size) * choices.pick(2, 1, 2**20),
        "attention.compress_ratios": block_size,
        "embedding_length_per_layer_input": row(32, 3),
        "ple.layers": size([0], [], past=([0, 1], [9])),
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": size(4, 1, past=(5,)),
        "ple.eos_token_id": 2,
        "ple.layer_multipliers": [2**62 + 1 + 2 * each for each in range(longest)],
        "ple.head_offsets": [_NGRAM_ROWS // 2] * heads,
        "ple.head_vocab_sizes": [size(_NGRAM_ROWS // 2, 1, past=(0, _NGRAM_ROWS))] * heads,
    }


class Invention(Weights):
    """A file in the making. After a refusal it stays unfinished, to be refused again when it is opened."""

    def __init__(self, choices, keys):
        self.keys, self.tensors, self._choices, self._rng = keys, {}, choices, np.random.default_rng(0)
        self._optional = tuple(ending for ending in _OPTIONAL if choices.one_in(2))
        super().__init__(GgufFile(Path(), Metadata(Path(), keys), self.tensors, 0))

    def __contains__(self, name):
        wanted = name.endswith(self._optional)
        if wanted and name.endswith(".scale"):
            self.tensor(name, 1)
        return wanted or name in self.tensors

    def shape_of(self, name):
        """Only its first side and its rank are asked for."""
        return (_NGRAM_ROWS,)

    def tensor(self, name, *shape):
        if math.prod(shape) > _MOST_VALUES:
            raise self.refusal("is too large to try")
        if name not in self.tensors:
            fitting = [kind for kind in WEIGHT_TYPES if shape[-1] % GGML_QUANT_SIZES[kind][0] == 0]
            kind = self._choices.pick(*fitting) if len(shape) > 1 else Type.F32
            blocks = math.prod(shape) // GGML_QUANT_SIZES[kind][0]
            data = random_blocks(kind, blocks, shape[-1] ** -0.5 if len(shape) > 1 else 1, self._rng)
            if sign := _SIGNS.get(name.split(".", 2)[-1] if name.startswith("blk.") else name):
                data = (sign * (0.1 + abs(data.view(np.float32)))).view(np.uint8)
            self.tensors[name] = GgufTensor(name, kind, shape, data.ravel())
        return self.tensors[name]

    def as_model(self):
        with suppress(LocalspecError):
            model = FAMILIES[self.architecture](self, CacheLayout(1))
            self.as_drafter(model)
            return model

    def as_drafter(self, target):
        with suppress(LocalspecError):
            if self.architecture == "dflash":
                DFlash(self, target, CacheLayout(1))
            elif self.architecture == "gemma4-assistant":
                Assistant(self, target)
            elif self.count("nextn_predict_layers"):
                MTP_HEADS[self.architecture](self, target, CacheLayout(1))

    def parts(self):
        """The file's header, and its data."""
        alignment, entries, data = self.keys.get("general.alignment", 32), [], bytearray()
        for name, tensor in self.tensors.items():
            data += bytes(-len(data) % alignment)
            entries.append(gguf_bytes.tensor(name, tensor.shape, tensor.type, len(data)))
            data += tensor.data.tobytes()
        keys = [gguf_bytes.key(name, *_stored(value)) for name, value in self.keys.items()]
        return gguf_bytes.gguf(keys, entries, alignment=alignment), data

    def write(self, path):
        path.unlink(missing_ok=True)  # an earlier input's map of it may still be there
        path.write_bytes(b"".join(self.parts()))
        return path


def _stored(value):
    """A value's type and bytes."""
    if isinstance(value, str):
        return GGUFValueType.STRING, gguf_bytes.text(value)
    if isinstance(value, list):
        items = [_stored(item) for item in value]
        kind = items[0][0] if items else GGUFValueType.INT64
        return GGUFValueType.ARRAY, gguf_bytes.array(kind, len(items), b"".join(item for _, item in items))
    kind, code = {bool: ("BOOL", "?"), int: ("INT64", "q"), float: ("FLOAT64", "d")}[type(value)]
    return GGUFValueType[kind], struct.pack(f"<{code}", value)
