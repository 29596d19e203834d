"""The real command line, whose engine says what the prompt tells it to: `python -m server.scripted serve ...`.

The script's tokens are forced through the real verifier and drafted too, so rounds hold several. A grammar is never
overruled: while one binds, the model's own logits choose, and the script is only drafted.
"""

import re

_DIRECTIONS = re.compile(r"SAY([a-p]*)\.(?: THEN([a-p]*)\.)?")
_TO_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_FROM_LETTERS = str.maketrans("abcdefghijklmnop", "0123456789abcdef")
SCRIPTED_ENGINE = "server.scripted_engine:ScriptedEngine"
END = "<|im_end|>"
FILLER = 100  # the token that is drafted where there is no script. A bias for it makes a reply grow fast
FAIL_THIRD = "FAILTHIRD"  # in a prompt: the third of n choices is refused
SLOWLY = "SLOWLY"  # in a prompt: each round and each chunk of prefill takes a while


def say(text, then=None):
    """Text for a prompt. `then` is said instead once a tool's result follows."""
    first, second = ((each or "").encode().hex().translate(_TO_LETTERS) for each in (text, then))
    return f"SAY{first}." + (f" THEN{second}." if then else "")


def xml_call(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def script_of(prompt):
    """What the prompt's last directions say, up to the end of the turn. Empty if it has none."""
    for found in list(_DIRECTIONS.finditer(prompt))[-1:]:
        letters = found[2] if found[2] and "</tool_response>" in prompt[found.end() :] else found[1]
        return bytes.fromhex(letters.translate(_FROM_LETTERS)).decode() + END
    return ""


if __name__ == "__main__":
    from localspec.cli.main import main
    from localspec.engine.worker.client import EngineWorker
    from localspec.server import exchange

    EngineWorker.engine_factory = SCRIPTED_ENGINE
    exchange.KEEP_ALIVE_SECONDS = 0.2
    main()
