"""Ranks localspec's settings, and says whether speculation pays and with which of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.bench.figures import Timed, acceptance
from localspec.bench.intervals import CONFIDENCE, Interval, log_speed, speed_ratio
from localspec.bench.plan import TEMPERATURES, Setting
from localspec.conversations.totals import Rate, Totals

Turns = Mapping[Setting, Sequence[Timed]]  # in the order of Plan.settings


@dataclass(frozen=True)
class Standing(Setting):
    tokens_per_second: float
    over_plain: Interval
    over_plain_by_temperature: dict[float, Interval]
    tokens_per_round: float
    acceptance: float | None
    by_position: list[Rate]  # of the rounds that drafted that far, those that accepted that far
    tied: bool  # it differs from the winner by no more than the noise


@dataclass(frozen=True)
class Ranking:
    standings: list[Standing]  # the fastest first
    winner: str  # its setting
    verdict: str
    remarks: list[str]

    @property
    def best(self) -> Standing:
        return next(each for each in self.standings if each.setting == self.winner)


def rank(turns: Turns) -> Ranking:
    """The default wins unless another setting beats it, so noise alone seldom changes the winner."""
    plain, *drafting = turns
    default = drafting[0] if drafting else plain
    speeds = {setting: math.exp(log_speed(replies)[0]) for setting, replies in turns.items()}
    by_speed = sorted(turns, key=lambda setting: -speeds[setting])

    def beats(one: Setting, other: Setting) -> bool:
        """Among many settings one would by luck, so each comparison is stricter (Bonferroni), but for the main one."""
        count = 1 if {one, other} == {plain, default} else len(drafting)
        return speed_ratio(turns[one], turns[other], 1 - (1 - CONFIDENCE) / count).low > 1

    challengers = [each for each in by_speed if beats(each, default)]
    winner = next((each for each in turns if each in challengers and not beats(challengers[0], each)), default)
    tied = [each for each in by_speed if each != winner and not (beats(winner, each) or beats(each, winner))]
    remarks = [f"Within the noise of the winner: {'; '.join(each.words for each in tied)}."] if tied else []
    if len(alone := [each for each in by_speed if len(each.drafters) == 1 and not each.draft_len]) > 1:
        first, second = (each.drafters[0] for each in alone[:2])
        remarks.append(
            f"The best drafter alone is {first}, at {_ratio(turns, *alone[:2])} the speed of {second}."
            if beats(*alone[:2])
            else f"Alone, {first} and {second} are within the noise of each other."
        )
    standings = [_standing(each, turns[each], turns[plain], speeds[each], each in tied) for each in by_speed]
    return Ranking(standings, winner.setting, _verdict(turns, winner, default, plain), remarks)


def _verdict(turns: Turns, winner: Setting, default: Setting, plain: Setting) -> str:
    if default == plain:
        return "No drafter is loaded, so there is nothing to rank. --draft auto loads them all."
    if winner == plain:
        return f"Speculation does not pay here: {default.words} has {_ratio(turns, default, plain)} the plain speed."
    gain = f"{winner.words} has {_ratio(turns, winner, plain)} the plain speed"
    if speed_ratio(turns[winner], turns[plain]).low <= 1:
        return f"Speculation makes no difference here that is beyond the noise: {gain}."
    if winner == default:
        return f"Speculation pays: {gain}, and no other setting beats that by more than the noise."
    return f"Speculation pays: {gain}, and {_ratio(turns, winner, default)} that of {default.words}."


def _ratio(turns: Turns, one: Setting, other: Setting) -> str:
    ratio = speed_ratio(turns[one], turns[other])
    return f"{ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"


def _standing(setting: Setting, own: Sequence[Timed], plain: Sequence[Timed], speed: float, tied: bool) -> Standing:
    def at(temperature: float) -> Interval:
        ours, theirs = ([each for each in side if each.temperature == temperature] for side in (own, plain))
        return speed_ratio(ours, theirs)

    replies = [each.reply for each in own]
    return Standing(
        **vars(setting),
        tokens_per_second=speed,
        over_plain=speed_ratio(own, plain),
        over_plain_by_temperature={temperature: at(temperature) for temperature in TEMPERATURES},
        tokens_per_round=sum(each.tokens for each in replies) / sum(each.rounds for each in replies),
        acceptance=acceptance(replies),
        by_position=sum((Totals(by_position=list(each.by_position)) for each in replies), Totals()).by_position,
        tied=tied,
    )
