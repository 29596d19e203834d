from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.vocabularies import metadata_of
from transformers.convert_slow_tokenizer import bytes_to_unicode

from localspec.errors import LocalspecError
from localspec.text.stream import TextStream
from localspec.text.vocabulary import Vocabulary

LETTER_OF_BYTE = bytes_to_unicode()


def stream_over(pieces, stop):
    """A stream whose token i is pieces[i]."""
    tokens = ["".join(LETTER_OF_BYTE[byte] for byte in piece) for piece in pieces]
    return TextStream(Vocabulary.from_metadata(metadata_of(model="gpt2", tokens=tokens)), stop)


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
    stream = stream_over(pieces, stop)
    text = "".join(stream.push(token_id) for token_id in range(len(pieces))) + stream.finish()
    assert (text, stream.stopped) == whole_text_answer(data, stop)


def test_it_stops_on_the_token_that_completes_the_stop_string():
    stream = stream_over([b"a", b" b E", b"N", b"D c", b" d"], ["END"])
    steps = [(stream.push(token_id), stream.stopped) for token_id in range(5)]
    assert steps == [("a", False), (" b ", False), ("", False), ("", True), ("", True)]
    assert (stream.finish(), stream.stop_string) == ("", "END")


def test_text_is_held_no_longer_than_needed():
    stream = stream_over([b"EN", b"EN", b"x\xc3", b"\xa9E", b"\xc3"], ["END"])
    assert [stream.push(token_id) for token_id in range(5)] == ["", "EN", "ENx", "é", ""]
    assert stream.finish() == "E\ufffd"


def test_an_empty_stop_string_is_refused():
    with pytest.raises(LocalspecError, match="stop string is empty"):
        stream_over([b"a"], ["x", ""])
