"""Each kind of synthetic model. UD-Q4_K_M has its real types. Of the others only totals are known."""

from dataclasses import replace
from typing import NamedTuple

from localspec.gguf.convert.vision import Tower
from localspec.gguf.synthetic.shapes import PAROQUANT_ROLES, DFlash2, FlashNext, Hybrid
from localspec.gguf.synthetic.type_mix import TypeMix


class Kind(NamedTuple):
    model: Hybrid | DFlash2 | Tower
    mix: TypeMix


_27B = Hybrid(
    layers=64, width=5120, hidden=17408, heads=24, kv_heads=4, key_heads=16, value_heads=48, vocabulary=248320
)
_2B = replace(_27B, layers=24, width=2048, hidden=6144, heads=8, kv_heads=2, value_heads=32, mtp=False, tied=True)
_FLASH_NEXT = FlashNext(
    layers=48, width=2560, hidden=640, heads=24, kv_heads=2, key_heads=16, value_heads=48, vocabulary=248320
)
_TOWER = Tower(layers=27, width=1152, hidden=4304, heads=16, output_width=_27B.width)
_TINY = Hybrid(layers=4, width=512, hidden=768, heads=4, kv_heads=2, key_heads=2, value_heads=6, vocabulary=1024)

_LETTERS = dict(zip("34568xns", ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ4_NL", "IQ3_S"), strict=True))


def _by_layer(**letters: str) -> dict[str, str]:
    """A letter for each of the 27B's layers that has the role. The MTP block is the last with attention and an FFN."""
    return {
        name: _LETTERS[letter]
        for role, row in letters.items()
        for name, letter in zip((name for name in _27B.shapes() if name.endswith(f".{role}.weight")), row, strict=True)
    }


# From the header of Unsloth's upload of August 2026.
_UD_Q4_K_M = TypeMix(
    "Q8_0",
    {"token_embd": {"Q4_K": 1}, "output": {"Q6_K": 1}, "nextn.eh_proj": {"Q6_K": 1}},
    known=_by_layer(
        attn_q="54x444xxx44xxxx56",
        attn_k="45666568665565668",
        attn_v="55856688655588888",
        attn_output="655x5666555555556",
        attn_qkv="5444444444444544n4555445555xxxx44444454444x4x545",
        attn_gate="544454x45x444xxx454554444444xx44x4x4xx454x555545",
        ssm_out="5655565555x4xxx5645655455x5554555545555555655555",
        ffn_gate="xxx4xx4xxx4sx3333xxx44xx555nxx4xxxxxx4xx4x44xxxxxxn44445555555556",
        ffn_up="3xx44xx4xxxxxx3xxxxxx45x454nxxxx4x44xx5x454xxxx4x4545555555555566",
        ffn_down="xnnn444x4xxxx3ssxsxx44445555xx4xxx455x555xxxxxxxxx555555555555566",
    ),
)
# Adds up to the count of each type and to the size of that month's upload. Its MTP layer is taken to be UD-Q4_K_M's.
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
    known={name: kind for name, kind in _UD_Q4_K_M.known.items() if name.startswith(f"blk.{_27B.layers}.")},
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
# Four bits for the experts and the n-gram table, as owners of one card run it. Rows of 640 and 160 take no K-quant.
_FOUR_BIT_EXPERTS = TypeMix(
    "Q8_0",
    {
        **{role: {"Q4_K": 1} for role in ("ffn_gate_exps", "ffn_up_exps")},
        **{role: {"IQ4_NL": 1} for role in ("ffn_down_exps", "per_layer_token_embd")},
        "ffn_gate_inp": {"BF16": 1},
        "output": {"Q6_K": 1},
    },
)
_PAROQUANT = TypeMix("Q8_0", {role: {"Q4_1": 1} for role in PAROQUANT_ROLES})
_POSITIONS = {"v.position_embd": {"F32": 1}}
_Q8_0_TOWER = TypeMix("Q8_0", _POSITIONS | {"v.patch_embd": {"F32": 1}, "ffn_down": {"F16": 1}})

KINDS = {
    "UD-Q4_K_M": Kind(_27B, _UD_Q4_K_M),
    "UD-Q4_K_XL": Kind(_27B, _UD_Q4_K_XL),
    "UD-Q6_K_XL": Kind(_27B, _UD_Q6_K_XL),
    "MXFP4": Kind(_27B, TypeMix("MXFP4", {"output": {"Q6_K": 1}})),
    "MXFP4-native": Kind(_27B, _MXFP4_NATIVE),
    "PARO": Kind(replace(_27B, mtp=False, rotated=True), _PAROQUANT),
    "PARO-unrotated": Kind(replace(_27B, mtp=False), _PAROQUANT),
    "DFlash2": Kind(DFlash2(_27B, target_layers=(6, 20, 34, 48, 62), layers=5, heads=32, kv_heads=8), _Q4_K_M_DRAFTER),
    # Its embedding is also its head, and so takes the head's type.
    "2B": Kind(_2B, replace(_UD_Q4_K_XL, roles={**_UD_Q4_K_XL.roles, "token_embd": _UD_Q4_K_XL.roles["output"]})),
    "Flash-Next": Kind(_FLASH_NEXT, _FOUR_BIT_EXPERTS),
    "mmproj-F16": Kind(_TOWER, TypeMix("F16", _POSITIONS)),
    "mmproj-BF16": Kind(_TOWER, TypeMix("BF16", _POSITIONS | {"v.patch_embd": {"F32": 1}})),
    "mmproj-Q8_0": Kind(_TOWER, _Q8_0_TOWER),
    # The least that can take the output of those.
    "tiny-wide": Kind(replace(_TINY, width=_27B.width, mtp=False), TypeMix("Q8_0")),
    "tiny-MXFP4-native": Kind(_TINY, _MXFP4_NATIVE),
}
