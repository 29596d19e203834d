"""Small random models that see images, and images to show them."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import pytest

from localspec.engine.requests import Chat, Image
from localspec.gguf.convert.writer import convert_mmproj
from localspec.text.templates.template import IMAGE_TOKENS
from support.tiny_models import VOCABULARY_SIZE, load_checkpoint, make_gguf

START, PAD, END = range(VOCABULARY_SIZE, VOCABULARY_SIZE + 3)
# The real head size, and widths that are no multiple of 32.
TOWER = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 200, "num_position_embeddings": 49}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 32768}
SMALL |= {"head_dim": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64}


class SeeingModel(NamedTuple):
    path: Path
    mmproj: Path  # in a folder of its own, where it is not found by default
    checkpoint: Path  # of both


def make_seeing_model(folder, family="qwen35", weight_type="F32", *, tower=TOWER, tower_seed=0, **options):
    """`options` are those of make_gguf."""
    import torch
    import transformers
    from safetensors.torch import save_file

    path = make_gguf(
        folder / "text", family, weight_type, more_tokens=IMAGE_TOKENS, vocab_size=VOCABULARY_SIZE + 32, **options
    )
    text = load_checkpoint(path.parent)
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=tower | {"out_hidden_size": text.config.hidden_size},
        image_token_id=PAD,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    generator = torch.Generator().manual_seed(tower_seed)
    with torch.no_grad():
        for name, parameter in model.model.visual.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if noise.ndim == 1:
                parameter.copy_(0.3 * noise + name.endswith("weight"))
            else:
                parameter.copy_(
                    noise if "pos_embed" in name else (1 + ("qkv" in name) / 2) * noise / noise[0].numel() ** 0.5
                )
    model.save_pretrained(checkpoint := folder / "checkpoint")
    transformers.AutoTokenizer.from_pretrained(path.parent).save_pretrained(checkpoint)
    model.config.save_pretrained(alone := folder / "tower")  # as qwen4exp's other tensors cannot be converted
    tensors = {f"model.visual.{name}": each for name, each in model.model.visual.state_dict().items()}
    save_file(tensors, alone / "model.safetensors")
    convert_mmproj(alone, mmproj := alone / "mmproj.gguf", "F32" if weight_type == "F32" else "F16")
    return SeeingModel(path, mmproj, checkpoint)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A quick hybrid in Q8_0 with an MTP head, and its tower in F16."""
    return make_seeing_model(tmp_path_factory.mktemp("seeing"), "qwen35", "Q8_0", mtp=True, **SMALL)


def picture(width=320, height=256, seed=0, kind="PNG"):
    """A file of blobs of colour. By default it takes 80 tokens, and is not scaled."""
    coarse = np.random.default_rng(seed).integers(256, size=(-(-height // 6), -(-width // 6), 3), dtype=np.uint8)
    PIL.Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def asking(*turns):
    """A chat in which the user and the assistant take turns. A turn is a text, or a list of texts and files."""

    def content(turn):
        return turn if isinstance(turn, str) else [Image(each) if isinstance(each, bytes) else each for each in turn]

    return Chat([{"role": ("user", "assistant")[at % 2], "content": content(turn)} for at, turn in enumerate(turns)])
