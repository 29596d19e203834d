"""The architectures that localspec runs, and what kind of model a file holds."""

from collections.abc import Callable
from enum import Enum
from functools import partial

from localspec.errors import LocalspecError
from localspec.gguf.pooling import PoolingType, pooling_of
from localspec.gguf.reader import GgufFile
from localspec.models.decoder import Decoder
from localspec.models.dflash import DFlash
from localspec.models.gemma4 import Gemma4
from localspec.models.gemma4_assistant import Assistant
from localspec.models.gpt_oss import gpt_oss
from localspec.models.granite import granite
from localspec.models.hybrid import hybrid
from localspec.models.mistral3 import mistral3
from localspec.models.mtp import HybridMtpHead, MtpHead, has_mtp_head
from localspec.models.qwen4exp import Qwen4Exp, Qwen4ExpMtpHead
from localspec.models.transformer import transformer
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout

FAMILIES: dict[str, Callable[[Weights, CacheLayout], Decoder]] = {
    "llama": partial(transformer, neighbours=True),
    "qwen2": transformer,
    "qwen3": partial(transformer, head_norms=True),
    "qwen3moe": partial(transformer, head_norms=True),
    "qwen35": hybrid,
    "qwen35moe": hybrid,
    "qwen4exp": Qwen4Exp,
    "gemma4": Gemma4,
    "gpt-oss": gpt_oss,
    "granitemoe": granite,
    "mistral3": mistral3,
}
MTP_HEADS: dict[str, Callable[[Weights, Decoder, CacheLayout], MtpHead]] = {
    "qwen35": HybridMtpHead,
    "qwen35moe": HybridMtpHead,
    "qwen4exp": Qwen4ExpMtpHead,
}
_OTHER_DRAFTERS = {
    "eagle3": "an EAGLE-3 drafter",
    "dflash-draft": "a fork's form of DFlash",
    "qwen35-dflash-draft": "a fork's form of DFlash",
}


class Kind(Enum):
    MODEL = "a model"
    MTP = "an MTP head"
    DFLASH = "a DFlash drafter"
    ASSISTANT = "a Gemma 4 assistant"


_DRAFTERS = {"dflash": Kind.DFLASH, "gemma4-assistant": Kind.ASSISTANT}


def kind_of(file: GgufFile) -> Kind:
    weights = Weights(file)
    name = weights.architecture
    weights.refuse_keys(["prism.hadamard."], "holds rotated weights")
    if name in _DRAFTERS:
        return _DRAFTERS[name]
    if name == "clip":
        raise LocalspecError(f"{file.path} is a vision tower. Name its model, and give this file with --mmproj.")
    if name in _OTHER_DRAFTERS:
        raise weights.refusal(f"is {_OTHER_DRAFTERS[name]} ({name}), which localspec does not implement")
    if pooling_of(file.metadata) == PoolingType.RANK:
        raise weights.refusal("is a reranker (its pooling type is rank), which localspec does not implement")
    if not file.metadata.flag(weights.key("attention.causal"), True):
        raise weights.refusal(f"is an encoder ({name!r}, with non-causal attention), and localspec runs only decoders")
    if name not in FAMILIES:
        raise weights.refusal(f"is a {name!r} model, and localspec runs {', '.join(FAMILIES)}")
    has_trunk = any(tensor.startswith("blk.0.") for tensor in file.tensors)
    return Kind.MTP if embeds_mtp(file) and not has_trunk else Kind.MODEL


def embeds_mtp(file: GgufFile) -> bool:
    weights = Weights(file)
    return weights.architecture in MTP_HEADS and has_mtp_head(weights)


def model_weights(file: GgufFile, *, embedding: bool = False) -> Weights:
    """Of a model that generates text, or else of an embedding model."""
    if (kind := kind_of(file)) != Kind.MODEL:
        raise Weights(file).refusal(f"is {kind.value}, which can only be the --draft of its model")
    weights, pools = Weights(file), pooling_of(file.metadata) != PoolingType.NONE
    if pools and not embedding:
        raise LocalspecError(
            f"{file.path} is an embedding model, which writes no text. "
            "Serve it beside a chat model, with localspec serve --embedding-model."
        )
    if embedding and not pools:
        raise LocalspecError(
            f"{file.path} is not an embedding model, as it sets no {weights.key('pooling_type')}. "
            "Use one such as qwen3-embedding-0.6b."
        )
    return weights


def read_model(file: GgufFile, layout: CacheLayout, *, embedding: bool = False) -> Decoder:
    weights = model_weights(file, embedding=embedding)
    model = FAMILIES[weights.architecture](weights, layout)
    if embeds_mtp(file):  # checked even if it will not be used
        MTP_HEADS[weights.architecture](weights, model, CacheLayout(1))
    if embedding and model.ngrams:
        raise weights.refusal("is an embedding model with an n-gram table, which localspec does not implement")
    weights.refuse_unused()
    return model


def read_mtp(file: GgufFile, target: Decoder, layout: CacheLayout) -> MtpHead:
    """From a side file or the target's own."""
    weights = Weights(file)
    head = MTP_HEADS[weights.architecture](weights, target, layout)
    if kind_of(file) == Kind.MTP:
        # Copies of the target's, which are loaded already.
        weights.skip("token_embd", "output", "output_norm", "output_hc_norm", "output_hc_down", "output_hc_up")
        weights.refuse_unused()
    return head


def read_draft_model(file: GgufFile, layout: CacheLayout) -> Decoder:
    if (model := read_model(file, layout)).ngrams:
        raise Weights(file).refusal("cannot draft, as each draft would wait for its n-gram table on disk")
    return model


def read_assistant(file: GgufFile, target: Decoder) -> Assistant:
    weights = Weights(file)
    drafter = Assistant(weights, target)
    weights.refuse_unused()
    return drafter


def read_dflash(file: GgufFile, target: Decoder, layout: CacheLayout) -> DFlash:
    weights = Weights(file)
    drafter = DFlash(weights, target, layout)
    weights.refuse_unused()
    return drafter
