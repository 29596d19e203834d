"""SmolLM2-135M-Instruct, its larger kin and Granite, downloaded once into the hub's standard cache."""

import functools
from pathlib import Path

import pytest

from localspec.gguf.convert.writer import convert_checkpoint
from localspec.gguf.reader import open_gguf
from localspec.text.tokenizer.tokenizer import Tokenizer

SMOLLM_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAMPLE_TEXT = """\
<|im_start|>user
Why does the sea have tides? Then show me how to print the times of a day's high tides in Python.<|im_end|>
<|im_start|>assistant
Tides come mostly from the Moon. Its gravity pulls harder on the near side of the Earth than on the far side, so the \
oceans form two bulges, and a coast passes through both of them in a little over a day. The Sun does the same with \
about half the strength, which is why tides are largest at new moon and at full moon.

```python
from datetime import datetime, timedelta

def high_tides(first, count=2):
    period = timedelta(hours=12, minutes=25)
    return [first + n * period for n in range(count)]

for tide in high_tides(datetime(2024, 6, 1, 4, 30)):
    print(tide.strftime("%H:%M"))
```

Real harbours differ from this by an hour or more, so check a local table before you sail.<|im_end|>
"""


def sample_ids(path):
    return Tokenizer(open_gguf(path).metadata).encode(SAMPLE_TEXT, add_special=True, parse_special=True)


def checkpoint(size):
    return downloaded(SMOLLM_REPO.replace("135M", size))


def downloaded(repo):
    """File by file, as a mirror may lack the listing of a commit that snapshot_download needs."""
    from huggingface_hub import hf_hub_download

    settings = ["config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"]
    names = [*(f"{name}.json" for name in settings), "model.safetensors"]
    [folder] = {Path(hf_hub_download(repo, name)).parent for name in names}
    return folder


@pytest.fixture(scope="session")
def smollm_checkpoint():
    """The checkpoint's folder."""
    return checkpoint("135M")


@pytest.fixture(scope="session")
def smollm_gguf(tmp_path_factory):
    """A function from a weight type and a size to the path of a GGUF, converted once a session."""
    folder = tmp_path_factory.mktemp("smollm")

    @functools.cache
    def convert(weight_type, size):
        output = folder / f"smollm2-{size.lower()}-{weight_type.lower()}.gguf"
        convert_checkpoint(checkpoint(size), output, weight_type)
        return output

    return lambda weight_type, size="135M": convert(weight_type.upper(), size)
