from hypothesis import given
from hypothesis import strategies as st

from localspec.tui.wording import printable


def test_controls_go_and_text_stays():
    assert printable("a\x1b[2Jb\x9b1m\x07\r\n\tcafé 👩‍💻") == "a[2Jb1m\n\tcafé 👩‍💻"


@given(st.text(), st.text())
def test_any_split_of_a_stream_gives_the_same_text(left, right):
    assert printable(left) + printable(right) == printable(left + right)
