"""Every word of a text reaches the screen, and a frame's work does not grow with the text."""

import random
import re
import sys
from collections import Counter
from itertools import count

import pytest
from rich.style import Style
from server.running import wait_until

from localspec.conversations.records import Question, Reply
from localspec.tui.rendering.code import LEXERS
from localspec.tui.rendering.lines import as_strip
from localspec.tui.rendering.look import Look
from localspec.tui.widgets.blocks import Notice, QuestionBlock, ReplyBlock

# Each @ becomes a word of its own.
SCRAPS = [
    *("@ ", "@", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\x1b[8m", "\x00", "\x9b", "\u2028", "界"),
    *("- ", "+ ", "1. ", "999999999) ", "> ", ">", "# ", "===\n", "---\n", "*", "**", "_", "~~", "`", "\\", "&amp;"),
    *("```", "```\n", "```@ @\n", "~~~py @\n", '"""', "|", "|@|@|\n", "|-|-|\n", "|@|@|@|@|\n", "[", "]", "(", ")"),
    *("[@](@ '@')", '![@ *@*](@ "@")', "[@]: @ '@'\n", "[@][@]", "[^@]: @\n", "<ab:@>", "<!-- @ -->", "<@ @='@'>"),
    *("<script>@\n", "[](@)", "[@](javascript:@)", "![![@](@)](@)", "- [ ] @\n", "@" + " " * 90 + "@", "👩‍💻 "),
]
HARD = {
    "a deep list": "".join(f"{'  ' * depth}- @\n" for depth in range(60)) + "\n@",
    "a deep list on one line": "- " * 300 + "@\n\n@",
    "large numbers": "".join(f"{' ' * 11 * depth}999999999. @\n\n" for depth in range(8)) + "@",
    "a deep quote": "".join(f"{'>' * depth} @\n" for depth in range(50)) + "\n@",
    "code in a deep quote": "> " * 18 + "```@\n" + ("> " * 18 + "@\n") * 40,
    "deep emphasis": "*" * 900 + "@" + "*" * 900 + "\n\n" + "*" * 240 + "@" + "*" * 240,
    "deep images": "![" * 100 + "@" + "](@)" * 100,
    "a wide table": "|@" * 60 + "|\n" + "|-" * 60 + "|\n" + ("|@" * 60 + "|\n") * 9,
    "extra cells": "|@|\n|-|\n" + "|@|\n" * 70 + "|@|@|\n" + "|@|\n" * 70,
    "a long cell": "|@|@|\n|-|-|\n|" + "@ " * 900 + "|@|\n|@|@|",
    "a lexer that rewrites": "```raw\n@\n```\n\n```robotframework\n@\t@\n```",
    "a table at a quote's end": "> |@|@|\n> |-|-|\n>",
}
LARGE = {
    "table": ("| a | b |\n|---|---|\n", "| one *two* | three |\n"),
    "code": ("```python\n", "x = add(1, 'two')\n"),
    "code in a list": ("1. a\n   ```python\n", "   x = 1\n"),
    "line of code": ("```python\n", "x = 1; "),
    "paragraph": ("", "some **bold** words "),
    "lines": ("", "a line\n"),
    "word": ("", "abcdefghij"),
    "list": ("", "- an item\n"),
    "inner list": ("- a\n  - b\n", "    - an item\n"),
    "quote": ("", "> a line\n"),
    "brackets": ("", "[![a"),
    "blank lines": ("a", "\n"),
}


def with_words(template):
    numbers = count()
    return re.sub("@", lambda _: f"Q{chr(0x100 + next(numbers) % 0x80)}J", template)


def lines_of(block, look):
    return [line for section in block.sections(look) for line in section.lines(look)]


def shown(block, look):
    """As the screen crops it."""
    return [as_strip(line, look.width, Style()).text.rstrip() for line in lines_of(block, look)]


def assert_all_shown(text, lines):
    """A word may be folded, so it is known by its middle letter."""
    wanted, found = (Counter(re.findall("[Q\u0100-\u017fJ界]", each)) for each in (text, "".join(lines)))
    assert found == wanted, text


def check(text, width, chance):
    look, reply = Look(width=width), Reply()
    streamed = ReplyBlock(reply)
    while len(reply.answer) < len(text):
        reply.answer = text[: len(reply.answer) + chance.randint(1, 2 + len(text) // 6)]
        assert_all_shown(reply.answer, shown(streamed, look))
    assert shown(streamed, look) == shown(ReplyBlock(Reply(text)), look), text


def random_text(chance):
    """Runs of one scrap make blocks that are deep, wide or long."""
    runs = ["".join(chance.choices(SCRAPS, k=chance.randint(1, 4))) for _ in range(chance.randint(1, 14))]
    return with_words("".join(run * chance.choice([1] * 12 + [3, 12, 70]) for run in runs))


@pytest.mark.parametrize("width", [20, 38, 78, 158])
def test_every_word_of_a_reply_is_shown_whole_and_streamed(width):
    chance = random.Random(width)
    for _ in range(30):
        check(random_text(chance), width, chance)


@pytest.mark.parametrize("name", HARD)
def test_what_markdown_cannot_show_is_shown_plainly(name):
    for width in (38, 118):
        check(with_words(HARD[name]), width, random.Random(0))


def test_every_word_of_all_other_text_is_shown():
    chance = random.Random(1)
    for text in [*(random_text(chance) for _ in range(20)), with_words("@ " * 8000)]:
        origins = [(end, chance.choice(["mtp", None])) for end in range(3, len(text), 7)]
        blocks = [Notice(text), QuestionBlock(Question(text), 2000), ReplyBlock(Reply(text, "", origins))]
        for block in (*blocks, ReplyBlock(Reply("", text, [], origins))):
            assert_all_shown(text, shown(block, Look(width=38, origins=True)))


def drawn(text, width=40):
    return shown(ReplyBlock(Reply(text)), Look(width=width))[:-1]


def test_what_other_renderers_hide_is_drawn():
    assert drawn('<!-- a -->\n[b]: c\n[*d*](é "f") ![g](h) <ab:c> [i](i) &lt;') == [
        "<!-- a -->",
        "[b]: c",
        'd (é "f") g (h) ab:c i <',
    ]
    assert drawn("7. one\n   - inner\n8. two\n\n> said") == ["7. one", "   • inner", "8. two", "", "│ said"]
    assert drawn("```py title=a\nb\n```") == [" py title=a", " b"]
    assert drawn("|a|\n|-|\n|b|+|\n\n*c*") == ["|a|", "|-|", "|b|+|", "", "c"]
    ten_deep = "".join(f"{'  ' * depth}- a\n" for depth in range(10))
    assert drawn(f"{ten_deep}\n**b**") == [*ten_deep.replace("-", "•").splitlines(), "", "b"]


def test_the_pieces_of_a_long_block_join_without_a_seam():
    assert drawn("| a | b |\n|---|---|\n| wider | c |\n" + "| d | e |\n" * 200)[2:] == [
        "wider   c",
        *["d       e"] * 200,
    ]
    assert drawn("- a\n  - b\n" + "    - c\n" * 200 + "- d") == ["• a", "  • b", *["    • c"] * 200, "• d"]
    assert drawn("> a\n>\n" * 200 + "> a") == [*["│ a", "│"] * 200, "│ a"]
    code = "1. a\n   ```\n" + "   # b\n\n" * 200 + "   ```\n\n# c"
    assert drawn(code) == ["1. a", *["    # b", ""] * 200, "", "# c"]


def test_a_string_keeps_its_colour_across_the_pieces_of_a_long_block():
    wait_until(lambda: LEXERS.get("python"))
    block = ReplyBlock(Reply('```Python\n"""\n' + "return\n" * 300 + '"""\n' + "return\n" * 300))
    strips = [as_strip(line, 30, Style()) for line in lines_of(block, Look(width=30))]
    colours = [part.style.color for strip in strips for part in strip if "return" in part.text]
    assert colours == [colours[0]] * 300 + [colours[-1]] * 300
    assert colours[-1] not in (None, colours[0])


def calls_made(work):
    calls = count()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("field", ["answer", "thinking"])
def test_a_frame_of_a_long_text_takes_few_calls(name, field):
    opening, unit = LARGE[name]
    wait_until(lambda: LEXERS.get("python"))

    def frame(length):
        reply = Reply(**{field: opening + unit * (length // len(unit))})
        block = ReplyBlock(reply)
        block.sections(Look())
        setattr(reply, field, getattr(reply, field) + unit)
        return calls_made(lambda: [section.lines(Look()) for section in block.sections(Look())[-3:]])

    assert frame(50_000) < 150_000  # parsing it all takes millions
