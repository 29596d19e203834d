"""The real command line, whose engine says what the prompt tells it to: `python -m server.scripted serve ...`.

The script's tokens are forced through the real verifier and drafted too, so rounds hold several. A grammar is never
overruled: while one binds, the model's own logits choose, and the script is only drafted.
"""

import re
import time

_DIRECTIONS = re.compile(r"SAY([a-p]*)\.(?: THEN([a-p]*)\.)?")
_TO_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_FROM_LETTERS = str.maketrans("abcdefghijklmnop", "0123456789abcdef")
END = "<|im_end|>"
SLOWLY = "SLOWLY"  # in a prompt: each round and each chunk of prefill takes a while


def say(text, then=None):
    """Text for a prompt. `then` is said instead once a tool's result follows."""
    first, second = ((each or "").encode().hex().translate(_TO_LETTERS) for each in (text, then))
    return f"SAY{first}." + (f" THEN{second}." if then else "")


def xml_call(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


class _Script:
    def __init__(self, reply, prompter):
        from localspec.engine.requests import Detokenize, Tokenize

        prompt = prompter.spell(Detokenize(reply.prompt.ids)).text
        self.slow, self.rest, self._reply = SLOWLY in prompt, [], reply
        for found in list(_DIRECTIONS.finditer(prompt))[-1:]:
            letters = found[2] if found[2] and "</tool_response>" in prompt[found.end() :] else found[1]
            text = bytes.fromhex(letters.translate(_FROM_LETTERS)).decode()
            self.rest = list(prompter.spell(Tokenize(text + END)).ids)

        steering, steer = reply.prompt.steering, reply.setup.steer
        took, substitute = steering.took, steering.substitute

        def scripted_took(token, grammar):
            del self.rest[: not steering.forced]
            return took(token, grammar)

        def scripted_substitute(piece, ends_reply):
            token = substitute(piece, ends_reply=ends_reply)
            del self.rest[: token is not None]
            return token

        steering.took, steering.substitute = scripted_took, scripted_substitute
        reply.setup.steer = lambda forced, masked: steer([] if masked else [*forced, *self.rest], masked=masked)

    def draft(self, position):
        upcoming = [*self._reply.prompt.steering.forced, *self.rest]
        ahead = position - len(self._reply.prompt.ids) - len(self._reply._ids)
        return upcoming[ahead] if ahead < len(upcoming) else 100


def patch_engine():
    from support.replies import ScriptedDrafter

    from localspec.engine import engine as module

    class ScriptedEngine(module.Engine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._drafter = ScriptedDrafter(self, None)

        def _prepare(self, request, cancelled):
            reply = super()._prepare(request, cancelled)
            events, script = reply.events, _Script(reply, self._prompter)

            def scripted_events(subject):
                self._drafter.script = script.draft
                for event in events(subject):
                    yield event
                    time.sleep(0.05 * script.slow)

            reply.events = scripted_events
            return reply

    module.Engine = ScriptedEngine


if __name__ == "__main__":
    from localspec.cli.main import main
    from localspec.engine import worker
    from localspec.server import exchange

    worker._CHILD_CODE = f"import server.scripted; server.scripted.patch_engine(); {worker._CHILD_CODE}"
    exchange.KEEP_ALIVE_SECONDS = 0.2
    main()
