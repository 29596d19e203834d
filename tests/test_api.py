import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from server.running import is_running, user, wait_until
from support.vision_models import data_url, picture

import localspec

ENDLESS = {"ignore_eos": True, "logit_bias": {40: 99}}


@pytest.fixture(scope="module")
def model(tiny_llama):
    with localspec.load(tiny_llama, threads=1, parallel=2, context=256) as loaded:
        yield loaded


def test_the_manual_s_example_runs(smollm_gguf, user_catalogue):
    user_catalogue.write_text(f'[models.smollm2-135m]\npath = "{smollm_gguf("Q8_0")}"\n')
    [example] = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[1] / "docs/python.md").read_text())
    done = subprocess.run([sys.executable, "-W", "error", "-c", example], capture_output=True, text=True)
    whole, streamed = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "") and "Paris" in whole and streamed == whole


def test_threads_share_a_model_and_each_gets_its_own_answer(model):
    def text(seed):
        return model.chat(user("Hi"), seed=seed, max_tokens=12)["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(text, range(3)))
    assert together == list(map(text, range(3))) and len(set(together)) == 3 and model.context == 256


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"messages": user("word " * 999)}, localspec.ContextOverflowError, "too long"),
        ({"messages": user("Hi"), "temperature": "warm"}, localspec.LocalspecError, "temperature is not valid"),
        ({"messages": user("Hi"), "model": "other"}, localspec.LocalspecError, "call load"),
    ],
)
def test_a_bad_request_raises(model, stream, fields, error, words):
    with pytest.raises(error, match=words):
        list(model.chat(stream=stream, **fields))


def test_closing_ends_a_stream_and_then_the_worker(tiny_llama):
    model = localspec.load(tiny_llama, threads=1)
    dispatcher = model._dispatcher
    worker = dispatcher.models.pid
    next(abandoned := model.chat(user("Hi"), stream=True, n=32, **ENDLESS))
    abandoned.close()
    wait_until(lambda: not list(dispatcher.replies()))
    assert dispatcher._metrics.requests.labels("cancelled")._value.get() > 0
    next(cut := model.chat(user("Hi"), stream=True, n=32, **ENDLESS))
    model.close()
    assert not is_running(worker)
    with pytest.raises(localspec.LocalspecError, match="shutting down"):
        list(cut)
    with pytest.raises(localspec.LocalspecError, match="closed"):
        model.chat(user("Hi"))


def test_a_tower_is_found_or_named_or_left_out(seeing, tmp_path):
    def image_tokens(path, **options):
        with localspec.load(path, threads=1, context=512, **options) as model:
            parts = [{"type": "image_url", "image_url": {"url": data_url(picture())}}]
            counts = [model.chat(user(each), max_tokens=1)["usage"]["prompt_tokens"] for each in (parts, "")]
            assert model.vision
            return counts[0] - counts[1] - 2

    beside = shutil.copy(seeing.path, tmp_path / "model.gguf")
    shutil.copy(seeing.mmproj, tmp_path / "mmproj-model.gguf")
    assert image_tokens(beside, image_min_tokens=320) == 320
    assert image_tokens(seeing.path, mmproj=seeing.mmproj, image_max_tokens=20) == 20
    with pytest.raises(localspec.LocalspecError, match="without its vision tower"):
        image_tokens(beside, mmproj="none")


def test_bad_options_are_named(tiny_llama):
    with pytest.raises(TypeError, match=r"no option 'contxt'.*context"):
        localspec.load(tiny_llama, contxt=9)
    with pytest.raises(localspec.LocalspecError, match="threads should be a whole number"):
        localspec.load(tiny_llama, threads="2")
    with pytest.raises(localspec.LocalspecError, match="does not exist"):
        localspec.load("missing.gguf")
