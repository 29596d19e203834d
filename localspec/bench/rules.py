"""What a seed costs in acceptance: both rules' exact probabilities, at the same positions of a model's own replies.

python -m localspec.bench.rules MODEL DRAFT_MODEL
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from localspec.bench.plan import TEMPERATURES, make_plan
from localspec.bench.prompts import read_prompts
from localspec.bench.tables import table
from localspec.engine.engine import Engine
from localspec.engine.events import Finished, Round, Token
from localspec.engine.requests import Chat, EngineOptions, Request
from localspec.errors import LocalspecError

Distribution = Mapping[int, float]

_PLAN = make_plan({}, 64, seed=1, quick=False)
_SAMPLING = _PLAN.sampling(TEMPERATURES[1])


def rejection_acceptance(target: Distribution, draft: Distribution) -> float:
    return sum(min(p, draft.get(token, 0)) for token, p in target.items())


def seeded_acceptance(target: Distribution, draft: Distribution) -> float:
    """The probability that shared Gumbel noise picks the same token from both (Daliri et al., arXiv 2408.07978)."""
    total = 0.0
    for token in target.keys() & draft.keys():
        ratios = (max(target.get(t, 0) / target[token], draft.get(t, 0) / draft[token]) for t in {*target, *draft})
        total += 1 / sum(ratios)
    return total


def _sampled_from(token: Token) -> Distribution:
    """Applies top-p and the temperature to the token's candidates, which are already the top-k."""
    assert _SAMPLING.temperature and _SAMPLING.top_p
    probabilities = np.exp([candidate.logprob for candidate in token.top])
    in_top_p = probabilities.cumsum() - probabilities < _SAMPLING.top_p * probabilities.sum()
    weights = probabilities[in_top_p] ** (1 / _SAMPLING.temperature)
    return {candidate.id: share for candidate, share in zip(token.top, weights / weights.sum(), strict=False)}


def _reply(engine: Engine, prompt: Chat | Sequence[int], most: int) -> tuple[Finished, list[Distribution]]:
    *events, last = engine.generate(Request(prompt, _SAMPLING, most, top_logprobs=_SAMPLING.top_k))
    assert isinstance(last, Finished)
    return last, [_sampled_from(token) for event in events if isinstance(event, Round) for token in event.tokens]


def acceptances(target: Engine, draft: Engine, chat: Chat) -> Iterator[tuple[float, float]]:
    """The acceptance probability under rejection sampling and under the seeded rule, at each position of a reply."""
    reply, distributions = _reply(target, chat, _PLAN.reply_tokens)
    for count, own in enumerate(distributions):
        [guess] = _reply(draft, (*reply.prompt_ids, *reply.ids[:count]), 1)[1]
        yield rejection_acceptance(own, guess), seeded_acceptance(own, guess)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2, metavar="MODEL", help="The model, and then its draft model.")
    first, second = (EngineOptions(name, draft="none", context=1024) for name in parser.parse_args().models)
    try:
        with Engine(first) as target, Engine(second) as draft:
            found = {
                category: [pair for prompt in prompts for pair in acceptances(target, draft, prompt.chat)]
                for category, prompts in read_prompts().items()
            }
    except LocalspecError as error:
        sys.exit(str(error))
    found["all"] = [pair for pairs in found.values() for pair in pairs]
    cells = [["Chance of acceptance", "positions", "rejection", "seeded"]]
    for name, pairs in found.items():
        cells.append([name, str(len(pairs)), *(f"{statistics.mean(rule):.1%}" for rule in zip(*pairs, strict=True))])
    print("\n".join(table(cells)))


if __name__ == "__main__":
    main()
