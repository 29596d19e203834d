"""The engine behind scripted.py. It is apart so that a front end need not import it."""

import time

from server.scripted import SLOWLY, script_of
from support.replies import ScriptedDrafter

from localspec.engine.engine import Engine
from localspec.engine.events import Round
from localspec.engine.requests import Detokenize, Tokenize


class _Script:
    def __init__(self, reply, answer):
        prompt = answer(Detokenize(reply.prompt.ids)).text
        self.slow, self.position, self._reply = SLOWLY in prompt, len(reply.prompt.ids), reply
        self.rest = list(answer(Tokenize(text)).ids) if (text := script_of(prompt)) else []

        constraints, constrain = reply.prompt.constraints, reply.setup.constrain
        took, substitute = constraints.took, constraints.substitute

        def scripted_took(token, grammar):
            del self.rest[: not constraints.forced]
            return took(token, grammar)

        def scripted_substitute(piece, ends_reply):
            token = substitute(piece, ends_reply=ends_reply)
            del self.rest[: token is not None]
            return token

        constraints.took, constraints.substitute = scripted_took, scripted_substitute
        reply.setup.constrain = lambda forced, masked: constrain([] if masked else [*forced, *self.rest], masked=masked)

    def draft(self, position):
        upcoming = [*self._reply.prompt.constraints.forced, *self.rest]
        ahead = position - self.position
        return upcoming[ahead] if ahead < len(upcoming) else 100


class ScriptedEngine(Engine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._drafter = ScriptedDrafter(self, None)

    def prepare(self, request, cancelled):
        reply = super().prepare(request, cancelled)
        events, script = reply.events, _Script(reply, self.answer)

        def scripted_events(subject):
            self._drafter.script = script.draft
            for event in events(subject):
                if isinstance(event, Round):
                    script.position += len(event.ids)
                yield event
                time.sleep(0.05 * script.slow)

        reply.events = scripted_events
        return reply
