"""The likely form of an MXFP4 file with a BF16 embedding, head and MTP block."""

import numpy as np
from support.passes import ModelRunner, mean_kl
from support.replies import open_engine, reply

from localspec.gguf.reader import open_gguf
from localspec.gguf.synthetic.writer import write_synthetic_model


def test_mxfp4_linears_with_a_bf16_embedding_head_and_mtp_block(tmp_path):
    write_synthetic_model(path := tmp_path / "native.gguf", "tiny-MXFP4-native", random=True)
    assert {tensor.type.name for tensor in open_gguf(path).tensors.values()} == {"MXFP4", "BF16", "F32"}
    tokens = np.random.default_rng(0).integers(0, 256, 24).tolist()
    assert mean_kl(*(ModelRunner(path, device, 32).logits(tokens) for device in ("cpu", "torch"))) < 0.004
    engine = open_engine(path, "auto", draft_len=2)
    drafted = reply(engine, tokens, max_tokens=8, drafters=["mtp"])
    assert drafted.timings.draft_n and drafted.ids == reply(engine, tokens, max_tokens=8, drafters=[]).ids
