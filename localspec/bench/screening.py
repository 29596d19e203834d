"""Finds llama.cpp's best speculative setting on short replies, so that only that one needs the full run."""

from dataclasses import dataclass, field
from functools import partial

from localspec.bench.figures import Row, fastest
from localspec.bench.peer_runner import PeerRunner
from localspec.bench.plan import TEMPERATURES, Plan
from localspec.bench.turns import Display, PromptIds, rows_of, take_turns

SURVIVORS = 3  # the best settings at temperature 0, which are tried at the next temperature too


@dataclass
class Screening:
    rows: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def ranking(self, temperature: float) -> list[str]:
        return [row.setting for row in fastest(self.rows) if row.temperature == temperature]


def screen(peer: PeerRunner, prompts: PromptIds, plan: Plan, display: Display) -> Screening:
    screening = Screening()
    candidates = {}
    for name, setting in peer.settings.items():
        if setting.in_quick_run or not plan.quick:
            if refusal := peer.refusal(name):
                screening.skipped[name] = refusal
            else:
                candidates[name] = setting
    firsts = {category: group[:1] for category, group in prompts.items()}
    for temperature in TEMPERATURES:
        if temperature == 0:
            names = [name for name, setting in candidates.items() if not setting.needs_temperature]
        else:
            names = screening.ranking(0)[:SURVIVORS]
            names += [name for name, setting in candidates.items() if setting.needs_temperature]
        step = partial(display.step, f"Screening llama.cpp at temperature {temperature:g}")
        turns = take_turns(
            [(peer, name) for name in names], firsts, [plan.sampling(temperature)], plan.screening_tokens, step
        )
        screening.rows += rows_of(turns, temperature)
    return screening
