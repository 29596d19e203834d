"""A model that costs next to nothing: one narrow random layer, with a real vocabulary and a template like Qwen3.8's.

python tests/server/synthetic.py SMOLLM2.gguf OUTPUT.gguf
"""

import sys
from pathlib import Path

import gguf
import numpy as np

from localspec.gguf.reader import open_gguf

TEMPLATE = Path(__file__).with_name("thinking_xml.jinja").read_text()
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
FIRST_TAG = 3  # SmolLM2 has spare control tokens from here on
WIDTH = 64


def make_synthetic_model(smollm, output, template=TEMPLATE, tag_type=gguf.TokenType.USER_DEFINED):
    """With no `tag_type`, each tag is several ordinary tokens."""
    source = open_gguf(Path(smollm)).metadata
    tokens, types = list(source.strings("tokenizer.ggml.tokens")), list(source.integers("tokenizer.ggml.token_type"))
    if tag_type:
        tokens[FIRST_TAG : FIRST_TAG + len(TAGS)] = TAGS
        types[FIRST_TAG : FIRST_TAG + len(TAGS)] = [int(tag_type)] * len(TAGS)
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_block_count(1)
    writer.add_context_length(262144)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(list(source.strings("tokenizer.ggml.merges")))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template(template)

    generator = np.random.default_rng(0)
    layer = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    rows = {"token_embd": len(tokens), "output": len(tokens)} | {f"blk.0.{name}": WIDTH for name in layer}
    for name, count in rows.items():
        values = generator.standard_normal((count, WIDTH), np.float32) * 2 / WIDTH**0.5
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


if __name__ == "__main__":
    make_synthetic_model(*sys.argv[1:])
