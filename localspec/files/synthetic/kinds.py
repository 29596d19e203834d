"""Each kind of stand-in. Only a file's totals are published, so which role has which type is an estimate."""

from dataclasses import replace
from typing import NamedTuple

from localspec.files.synthetic.shapes import DFlash2, Hybrid
from localspec.files.synthetic.type_mix import TypeMix


class Kind(NamedTuple):
    model: Hybrid | DFlash2
    mix: TypeMix


_27B = Hybrid(
    layers=64, width=5120, hidden=17408, heads=24, kv_heads=4, key_heads=16, value_heads=48, vocabulary=248320
)
_2B = replace(_27B, layers=24, width=2048, hidden=6144, heads=8, kv_heads=2, value_heads=32, mtp=False, tied=True)
_TINY = Hybrid(layers=4, width=512, hidden=768, heads=4, kv_heads=2, key_heads=2, value_heads=6, vocabulary=1024)

# Adds up to the published count of each type, and to the published size.
_UD_Q4_K_XL = TypeMix(
    "Q8_0",
    {
        "token_embd": {"Q4_K": 1},
        "output": {"Q6_K": 1},
        "attn_q": {"Q6_K": 1, "Q5_K": 9, "Q4_K": 5, "IQ4_XS": 2},
        "attn_k": {"Q8_0": 4, "Q6_K": 8, "Q5_K": 4, "Q4_K": 1},
        "attn_v": {"Q8_0": 9, "Q6_K": 6, "Q5_K": 2},
        "attn_output": {"Q6_K": 7, "Q5_K": 10},
        "attn_qkv": {"Q6_K": 2, "Q5_K": 22, "Q4_K": 19, "IQ4_XS": 4, "IQ4_NL": 1},
        "attn_gate": {"Q6_K": 4, "Q5_K": 30, "Q4_K": 10, "IQ4_XS": 4},
        "ssm_out": {"Q6_K": 12, "Q5_K": 33, "Q4_K": 3},
        "ffn_gate": {"Q6_K": 3, "Q5_K": 23, "Q4_K": 12, "IQ4_XS": 24, "Q3_K": 3},
        "ffn_up": {"Q6_K": 4, "Q5_K": 25, "Q4_K": 11, "IQ4_XS": 23, "IQ4_NL": 2},
        "ffn_down": {"Q6_K": 8, "Q5_K": 33, "Q4_K": 7, "IQ4_XS": 13, "IQ4_NL": 3, "IQ3_S": 1},
    },
)
# Adds up to the published share of the bytes for each type, and to the published size.
_UD_Q6_K_XL = TypeMix(
    "Q8_0",
    {
        "token_embd": {"Q6_K": 1},
        "attn_q": {"Q8_0": 12, "Q6_K": 5},
        "attn_qkv": {"Q8_0": 36, "Q6_K": 12},
        "attn_gate": {"Q8_0": 40, "Q6_K": 8},
        "ffn_gate": {"Q8_0": 14, "Q6_K": 42, "Q5_K": 9},
        "ffn_up": {"Q8_0": 16, "Q6_K": 41, "Q5_K": 8},
        "ffn_down": {"Q8_0": 29, "Q6_K": 36},
    },
)
_MXFP4_NATIVE = TypeMix("MXFP4", {"token_embd": {"BF16": 1}, "output": {"BF16": 1}}, mtp="BF16")
_Q4_K_M_DRAFTER = TypeMix("Q4_K", {"attn_v": {"Q6_K": 2, "Q4_K": 3}, "ffn_down": {"Q6_K": 2, "Q4_K": 3}})

KINDS = {
    "UD-Q4_K_XL": Kind(_27B, _UD_Q4_K_XL),
    "UD-Q6_K_XL": Kind(_27B, _UD_Q6_K_XL),
    "MXFP4": Kind(_27B, TypeMix("MXFP4", {"output": {"Q6_K": 1}})),
    "MXFP4-native": Kind(_27B, _MXFP4_NATIVE),
    "DFlash2": Kind(DFlash2(_27B, target_layers=(6, 20, 34, 48, 62), layers=5, heads=32, kv_heads=8), _Q4_K_M_DRAFTER),
    # Its embedding is also its head, and so takes the head's type.
    "2B": Kind(_2B, replace(_UD_Q4_K_XL, roles={**_UD_Q4_K_XL.roles, "token_embd": _UD_Q4_K_XL.roles["output"]})),
    "tiny-MXFP4-native": Kind(_TINY, _MXFP4_NATIVE),
}
