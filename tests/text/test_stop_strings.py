from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.errors import LocalspecError
from localspec.text.reader import ReplyReader


def whole_text_answer(data, stop):
    text = data.decode(errors="replace")
    for end in range(len(text) + 1):
        if lengths := [len(string) for string in stop if text[:end].endswith(string)]:
            return text[: end - max(lengths)], True
    return text, False


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([b"a", b"b", b"ab", "é".encode(), "😀".encode(), b"\xff", b"\xf0\x9f", b"\xed\xa0"])),
    st.lists(st.text("abé😀\ufffd", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 40)),
)
def test_any_split_gives_the_whole_text_answer(parts, stop, cuts):
    data = b"".join(parts)
    pieces = [data[start:end] for start, end in pairwise(sorted([0, *cuts, len(data)]))]
    reader = ReplyReader(stop)
    text = "".join(reader.push(piece)[0] for piece in pieces) + reader.finish(cut_off=False)[0]
    assert (text, bool(reader.stop_string)) == whole_text_answer(data, stop)


def test_it_stops_on_the_token_that_completes_the_stop_string():
    reader = ReplyReader(["END"])
    steps = [(reader.push(piece)[0], bool(reader.stop_string)) for piece in [b"a", b" b E", b"N", b"D c", b" d"]]
    assert steps == [("a", False), (" b ", False), ("", False), ("", True), ("", True)]
    assert (reader.finish(cut_off=True)[0], reader.stop_string) == ("", "END")


def test_text_is_held_no_longer_than_needed():
    reader = ReplyReader(["END"])
    pieces = [b"EN", b"EN", b"x\xc3", b"\xa9E", b"\xc3"]
    assert [reader.push(piece)[0] for piece in pieces] == ["", "EN", "ENx", "é", ""]
    assert reader.finish(cut_off=False)[0] == "E\ufffd"


def test_an_empty_stop_string_is_refused():
    with pytest.raises(LocalspecError, match="stop string is empty"):
        ReplyReader(["x", ""])
