"""How a chat's images reach its prompt."""

import itertools

import pytest
from support.replies import open_engine, reply
from support.vision_models import END, PAD, START, asking, picture

from localspec.engine.events import PromptTooLongError
from localspec.engine.images import preprocessing
from localspec.engine.images.placeholders import NOTE
from localspec.engine.requests import MAX_IMAGES, Chat, Image, Render, Request, Tool
from localspec.errors import ImageError

SPELLED = "<|vision_start|><|image_pad|><|vision_end|>"
SMALL, LARGE = picture(64, 64), picture(96, 64)
CUT_OFF = picture(seed=5)[:-4000]


@pytest.fixture(scope="module")
def engine(seeing):
    with open_engine(seeing.path, mmproj=str(seeing.mmproj), image_min_tokens=1) as engine:
        yield engine


@pytest.fixture
def decodings(monkeypatch):
    files, decode = [], preprocessing.decode_image
    monkeypatch.setattr(preprocessing, "decode_image", lambda data: files.append(data) or decode(data))
    return files


def runs_of_pads(ids):
    return [len(list(run)) for token, run in itertools.groupby(ids) if token == PAD]


def test_an_image_is_pads_between_two_tokens_with_no_line_break(engine):
    rendered = engine.answer(Render(chat := asking(["One", "Two", SMALL, LARGE, "Three"])))
    assert f"One\nTwo{SPELLED}{SPELLED}Three" in rendered.text
    start = rendered.ids.index(START)
    assert rendered.ids[start : start + 14] == (START, *[PAD] * 4, END, START, *[PAD] * 6, END)
    assert reply(engine, chat, max_tokens=1).prompt_ids == rendered.ids


def test_images_are_numbered_if_the_template_variable_asks(engine):
    chat = Chat(asking([SMALL], "Yes?", ["And", LARGE]).messages, variables={"add_vision_id": True})
    assert f"AndPicture 2: {SPELLED}" in engine.answer(Render(chat)).text


def test_an_image_in_a_tools_result_stays_in_it(engine):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "look", "arguments": {}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": ["Seen:", Image(LARGE, is_new=False)]}
    chat = Chat([*asking([SMALL]).messages, call, result], [Tool("look", "", {})])
    assert f"<tool_response>\nSeen:{SPELLED}\n</tool_response>" in engine.answer(Render(chat)).text
    assert [(each.height, each.width) for each in engine.prepare(Request(chat)).images] == [(2, 2), (2, 3)]


def test_a_template_that_drops_or_repeats_a_message_takes_its_images_along(seeing, tmp_path):
    (template := tmp_path / "odd.jinja").write_text(
        "{% for m in messages[::-1][:2] + messages[-1:] %}{{ m.content }}{% endfor %}."
    )
    with open_engine(
        seeing.path, mmproj=str(seeing.mmproj), image_min_tokens=1, chat_template_file=str(template)
    ) as engine:
        sequence = engine.prepare(Request(asking([picture(32, 32)], [SMALL], [LARGE])))
    assert [each.end - each.start for each in sequence.images] == runs_of_pads(sequence.tokens) == [6, 4, 6]


@pytest.mark.parametrize("data", [CUT_OFF, b"", b"<svg/>"], ids=["cut off", "empty", "another format"])
def test_a_bad_image_is_refused_when_new_and_a_note_when_old(engine, data):
    with pytest.raises(ImageError, match=r"The image a\.png cannot be read. It is") as refusal:
        engine.prepare(Request(asking(["See", Image(data, name="a.png")])))
    assert "a.png" not in refusal.value.gist
    old = engine.prepare(Request(asking(["See", Image(data, is_new=False)], "No.", [SMALL])))
    assert old.tokens == engine.prepare(Request(asking(f"See\n{NOTE}", "No.", [SMALL]))).tokens


def test_a_resent_file_is_not_decoded_again(engine, decodings):
    files = [picture(seed=seed) for seed in (10, 11)]
    reply(engine, asking(files[:1]), max_tokens=1)
    reply(engine, asking(files[:1], "Yes.", files[1:]), max_tokens=1)
    assert decodings == files


def test_pixels_that_were_dropped_are_decoded_again(engine, decodings):
    [image] = engine.prepare(Request(asking([picture(seed=12)]))).images
    pixels = image.pixels()
    engine._inputs._prompter._vision.preprocessor._pixels.clear()
    assert (image.pixels() == pixels).all() and len(decodings) == 2


def test_too_many_images_or_tokens_are_refused_before_any_is_decoded(engine, decodings):
    with pytest.raises(ImageError, match=f"the most is {MAX_IMAGES}"):
        engine.prepare(Request(asking([picture(8, 8)] * (MAX_IMAGES + 1))))
    many = asking([picture(seed=seed) for seed in range(20, 33)])
    with pytest.raises(PromptTooLongError):
        engine.prepare(Request(many))
    assert runs_of_pads(engine.answer(Render(many)).ids) == [80] * 13 and not decodings
