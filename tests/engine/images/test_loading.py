"""Where a tower goes, and what becomes of images and of the load when it cannot be used."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.crowds import serve
from support.gguf_edit import edited
from support.replies import GREEDY, open_engine, reply
from support.vision_models import PAD, asking, picture

from localspec.backends.capacity import HOST
from localspec.backends.gpu.capacity import empty_r9700s
from localspec.backends.gpu.streaming import StreamedGpu
from localspec.backends.placement import SplitOptions
from localspec.engine.images.placeholders import NOTE
from localspec.engine.images.programs import TowerPrograms
from localspec.engine.loading.offloading import plan_with_experts
from localspec.engine.loading.sources import open_files
from localspec.engine.loading.vision import with_vision
from localspec.engine.requests import Chat, EngineOptions, Image, Render, Request
from localspec.errors import ImageError, LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.gguf.synthetic.writer import write_synthetic_model
from localspec.models.vision import VisionTower
from localspec.program.planner import plan_memory

SMALL_IMAGES = {"image_min_tokens": 4, "image_max_tokens": 12}
CHAT = asking(["Look:", picture(128, 96), "Well?"])


def opened(seeing, **options):
    return open_engine(seeing.path, **{"mmproj": str(seeing.mmproj)} | SMALL_IMAGES | options)


def answer(engine, chat=CHAT):
    finished = reply(engine, chat, max_tokens=4)
    return finished.ids, finished.logprobs


@pytest.fixture
def found(monkeypatch):
    """Makes a file the one that is found by default."""
    return lambda path: monkeypatch.setattr("localspec.engine.loading.sources.find_mmproj", lambda *_, **__: path)


# ---- On a card ----


def test_a_card_with_nothing_to_spare_streams_the_tower_and_gives_the_same_bits(seeing, emulator, tmp_path):
    with opened(seeing, device="hip:0") as engine:
        assert not isinstance(engine.encoder.device, StreamedGpu)
        expected = answer(engine)
    emulator.set_cards("gfx1201:1000")
    with opened(seeing, device="hip:0", mmproj="none"):
        without = emulator.counters.device_bytes
    with opened(seeing, device="hip:0", mmproj=shutil.copy(seeing.mmproj, tmp_path)) as engine:
        (tmp_path / seeing.mmproj.name).write_bytes(b"A loaded model reads nothing from its files.")
        reply(engine, asking("Only text"), max_tokens=2)
        before = emulator.counters.device_bytes
        assert before - without <= 512 << 10  # for the embeddings of one chunk
        assert answer(engine) == expected
        assert emulator.counters.device_bytes - before == engine.encoder.device.layout.usage().total_bytes > 0


def test_a_card_that_has_filled_up_refuses_the_image_and_goes_on(seeing, emulator):
    emulator.set_cards("gfx1201:1000")
    with opened(seeing, device="hip:0", parallel=2) as engine:
        driver = engine.encoder.device.driver
        desktop = driver.another_stream()
        desktop.allocate(driver.free_bytes() - (256 << 10))
        served = serve(engine, [Request(each, GREEDY, 3, ignore_eos=True) for each in (asking("Hi"), CHAT)])
        assert len(served.finished(0).ids) == 3 and "--image-max-tokens" in str(served.events[1][-1])
        desktop.close()
        assert len(answer(engine)[0]) == 4


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_two_cards_see_what_one_does(seeing, emulator, split):
    with opened(seeing, device="hip:0") as engine:
        ids, logprobs = answer(engine)
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    with opened(seeing, device="hip:0,1", split=split) as engine:
        assert answer(engine) == (ids, pytest.approx(logprobs, abs=0.01))


def test_a_faulty_vision_kernel_is_found_at_load_and_stepped_down(seeing, emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with opened(seeing, device="torch") as engine:
        ids, logprobs = answer(engine)
    emulator.set_defects("layer_norm:partial:fast")
    with opened(seeing, device="hip:0") as engine:
        assert "safe vision kernels" in engine.info.warnings[0]
        assert answer(engine) == (ids, pytest.approx(logprobs, abs=0.01))


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    for kind in ("UD-Q4_K_XL", "mmproj-F16"):
        write_synthetic_model(folder / f"{kind}.gguf", kind)
    return EngineOptions(str(folder / "UD-Q4_K_XL.gguf"), mmproj=str(folder / "mmproj-F16.gguf"), draft="none")


def test_the_27b_keeps_its_context_and_holds_the_tower_only_with_room_to_spare(full_size):
    files = open_files(full_size)

    def planned(files, cards=1, **options):
        options = replace(full_size, **options)
        return with_vision(options, plan_with_experts(options, files, empty_r9700s(cards), SplitOptions())).memory

    blind, default, short = planned(replace(files, vision=None)), planned(files), planned(files, context=131072)
    assert 0 <= blind.context - default.context <= 1024 and default.context < default.longest
    assert default.places[0].vision_bytes == 0 and default.vision.size_bytes < 0.4e9 < default.vision.streamed_bytes
    assert short.places[0].vision_bytes == short.vision.size_bytes > 1e9 and not short.vision.streamed_bytes
    assert short.longest_fitting() == default.longest_fitting()
    assert sum(place.vision_bytes for place in planned(files, cards=2).places) == short.vision.size_bytes


def test_memory_grows_no_faster_than_the_patches(full_size):
    tower = VisionTower(open_gguf(open_files(full_size).vision.tower.file.path), 5120)

    def working_bytes(tokens):
        programs = TowerPrograms(tower, tokens, 2048).all
        usage = empty_r9700s(1).ranks[0].usage(programs)
        on_cpu = plan_memory(programs)
        return np.array([usage.total_bytes, on_cpu.scratch_bytes + sum(each.size_bytes for each in on_cpu.buffers)])

    first, second, third = map(working_bytes, (1024, 4096, 16384))
    assert (third - second) / (16384 - 4096) == pytest.approx((second - first) / (4096 - 1024), rel=0.01)


# ---- Without a tower ----


@pytest.mark.parametrize(("mmproj", "cure"), [("none", "without --no-mmproj"), ("auto", "--mmproj FILE")])
def test_a_new_image_names_the_cure_and_an_old_one_is_a_note(seeing, mmproj, cure):
    with opened(seeing, mmproj=mmproj) as engine:
        engine.warn = (warnings := []).append
        assert not (engine.info.vision or engine.info.warnings)
        with pytest.raises(ImageError, match=cure):
            reply(engine, CHAT)
        old = Chat([{"role": "user", "content": ["Look:", Image(picture(), is_new=False), "Well?"]}])
        assert answer(engine, old) == answer(engine, asking(f"Look:\n{NOTE}\nWell?")) == answer(engine, old)
        assert len(warnings) == 1 and cure in warnings[0]


def test_a_family_without_a_tower_says_so(seeing, tiny_llama):
    with pytest.raises(LocalspecError, match=r"--mmproj cannot be used.*Qwen3\.5"):
        open_engine(tiny_llama, mmproj=str(seeing.mmproj))
    with open_engine(tiny_llama, mmproj="auto") as engine, pytest.raises(ImageError, match=r"Qwen3\.5"):
        reply(engine, CHAT)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"clip.projector_type": "gemma4v"}, {}, "projector of type 'gemma4v'"),
        ({"clip.vision.projection_dim": 128}, {}, "model of width 128"),
        ({"clip.vision.is_deepstack_layers": [False, True]}, {}, "deepstack"),
        ({"clip.use_gelu": False}, {}, "GELU"),
        ({"clip.vision.attention.head_count": 5}, {}, "no kernel"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, {}, "image_std"),
        ({"clip.vision.block_count": 1}, {}, "no part of"),
        ({}, {"mm.2.weight": None}, r"lacks the tensor mm\.2"),
    ],
)
def test_a_wrong_tower_is_refused_if_named_and_else_left_out(seeing, found, tmp_path, keys, tensors, cause):
    found(path := edited(seeing.mmproj, tmp_path / "wrong.gguf", keys, tensors))
    with pytest.raises(LocalspecError, match=cause):
        opened(seeing, mmproj=str(path))
    with opened(seeing, mmproj="auto") as engine:
        assert len(engine.info.warnings) == 1 and not engine.info.vision
        with pytest.raises(ImageError, match=cause):
            reply(engine, CHAT)


def test_a_model_is_no_tower_and_a_tower_is_no_model(seeing):
    with pytest.raises(LocalspecError, match="no vision tower"):
        opened(seeing, mmproj=str(seeing.path))
    with pytest.raises(LocalspecError, match="--mmproj"):
        open_engine(seeing.mmproj)


def test_a_tower_whose_output_is_not_a_number_fails_only_its_request(seeing, tmp_path):
    damaged = edited(seeing.mmproj, tmp_path / "nan.gguf", {}, {"mm.2.weight": np.full((64, 576), np.nan, np.float16)})
    with opened(seeing, mmproj=str(damaged), parallel=2) as engine:
        served = serve(engine, [Request(each, GREEDY, 30, ignore_eos=True) for each in (asking("Hi"), CHAT)])
    assert len(served.finished(0).ids) == 30 and "not a number" in str(served.events[1][-1])


def test_a_tower_that_does_not_fit_is_left_out_or_refused(seeing, found, monkeypatch):
    found(seeing.mmproj)
    with opened(seeing, mmproj="none") as engine:
        needed = engine.info.memory_bytes
    monkeypatch.setattr("localspec.backends.host.available_memory", lambda: needed + (1 << 20))
    with pytest.raises(LocalspecError, match=f"more of {HOST}"):
        opened(seeing)
    with opened(seeing, mmproj="auto") as engine:
        assert "vision tower is left out" in engine.info.warnings[0]


@pytest.mark.parametrize("limits", [(0, None), (None, 16385), (9, 8)])
def test_impossible_limits_are_refused(seeing, limits):
    with pytest.raises(LocalspecError, match="--image-m"):
        opened(seeing, image_min_tokens=limits[0], image_max_tokens=limits[1])


def test_text_has_the_same_bits_with_a_tower(seeing):
    with opened(seeing) as with_tower, opened(seeing, mmproj="none") as without:
        chat = asking("Tell me of <|vision_start|><|image_pad|><|vision_end|>")
        assert answer(with_tower, chat) == answer(without, chat)
        assert PAD not in with_tower.answer(Render(chat)).ids
