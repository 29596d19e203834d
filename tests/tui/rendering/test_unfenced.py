import pytest

from localspec.conversations.records import Reply
from localspec.tui.rendering.look import Look
from localspec.tui.widgets.blocks import ReplyBlock

CODE = {
    "python": "# Helpers\nimport os\n\nclass A:\n    def __init__(self, *args, **rest):\n        # keep\n\n"
    "        self.x = a * b * c\n\n    # second\n    y = 1\n\n# Example usage\nprint(A.__name__)",
    "two spaces": "function f(a) {\n  # odd\n  if (a) {\n    return a*2*a;\n  }\n\n  /*\n   * why\n   */\n}",
    "c": "#include <stdio.h>\n\nint main() {\n\tint *p, *q;\n}".expandtabs(4),
    "yaml": "services:\n  web:\n    # public\n    ports:\n      - 80\n\n  db:\n    - x",
    "shell": '#!/bin/sh\n## loop\nfor f in *; do\n  echo "$f"\ndone',
    "a long function": "def f():\n" + "    if x:\n        # why\n        y = a * b * c\n\n" * 100 + "    return y",
}


def drawn(text):
    look = Look(width=60)
    lines = (line for section in ReplyBlock(Reply(text)).sections(look) for line in section.lines(look))
    return "\n".join(line.plain.rstrip() for line in lines).rstrip()


@pytest.mark.parametrize("name", CODE)
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_code_outside_a_fence_is_shown_as_it_was_written(name, gap):
    assert (
        drawn(f"Use **this** `f`:{gap}{CODE[name]}\n\nThat is *all*.")
        == f"Use this f:{gap}{CODE[name]}\n\nThat is all."
    )


def test_code_in_a_list_keeps_its_indentation():
    assert drawn("1. **Do:**\n   while x:\n       y = a*b*c") == "1. Do:\n   while x:\n       y = a*b*c"


def test_prose_is_still_markdown():
    prose = "1. **One**\n    is *first*\n   - and `f(x)`\n\nCall `g(x)` **now** (twice).\n\n## The `end`"
    assert drawn(prose) == "1. One\n   is first\n   • and f(x)\n\nCall g(x) now (twice).\n\n## The end"
