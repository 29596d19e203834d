from hypothesis import given
from hypothesis import strategies as st

from localspec.conversations.records import Question
from localspec.conversations.totals import Rate
from localspec.engine.events import Round, Token
from localspec.text.reader import ReplyReader, joined
from localspec.text.thinking import Phase
from localspec.tui.figures import Figures
from localspec.tui.reply import LiveReply


@given(st.data(), st.sampled_from(["<think>\nthink é k\n\n</think>\n\nthink 界 <", "think <t é"]))
def test_each_character_has_the_origin_of_the_token_that_ended_it(data, text):
    live, reader, rest = LiveReply(Question("")), ReplyReader(["é!"], Phase.UNDECIDED), text.encode()
    byte_sources = []
    while rest:
        sizes = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
        drafter, tokens, parts = data.draw(st.sampled_from(["a", "b"])), [], []
        for number, size in enumerate(sizes, 1):
            piece, rest = rest[:size], rest[size:]
            parts += reader.push(piece)[1]
            tokens.append(Token(0, piece, 0, "thinking" if reader.thinking.phase == Phase.THINKING else "answer", ()))
            byte_sources += [drafter if number < len(sizes) else None] * len(piece)
        parts += [] if rest else reader.finish(cut_off=True)[1]
        live.receive(Round("", (0,) * len(sizes), drafter, 3, len(sizes) - 1, 1, joined(parts), tuple(tokens)))
    live.catch_up()

    sources, reply = [byte_sources[len(text[: end + 1].encode()) - 1] for end in range(len(text))], live.reply
    for part, origins in ((reply.thinking, reply.thinking_origins), (reply.answer, reply.answer_origins)):
        found = [next(source for end, source in origins if at < end) for at in range(len(part))]
        assert found == sources[text.rindex(part) :][: len(part)]


def test_the_figures_of_known_rounds():
    figures = Figures()
    figures.add(Round("", (0,) * 4, "mtp", 3, 3, 0.5))  # before any plain pass was timed
    for _ in range(16):
        figures.add(Round("", (0,) * 2, "lookup", 2, 1, 0.04, plain_seconds=0.03))
    assert (figures.totals.acceptance.value, figures.recent.value) == (19 / 35, 0.5)
    assert [rate.value for rate in figures.totals.by_position] == [1, 1 / 17, 1]
    assert figures.totals.by_origin == {"mtp": 3, "lookup": 16, None: 17}
    assert round(figures.totals.speed_up, 6) == 1.5
    assert figures.totals.by_drafter == {"mtp": Rate(3, 3), "lookup": Rate(16, 32)}
    assert (figures.drafter, figures.length, figures.paused) == ("lookup", 2, False)
