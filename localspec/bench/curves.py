"""What the terminal's charts and the report's plots draw."""

from localspec.bench.ranking import Ranking, Standing


def by_length(ranking: Ranking) -> dict[str, list[Standing]]:
    """For each drafter that was timed at fixed lengths: those, rising, and last its own under the policy."""
    alone = sorted(
        (each for each in ranking.standings if len(each.drafters) == 1), key=lambda each: each.draft_len or 99
    )
    names = sorted({each.drafters[0] for each in alone if each.draft_len})
    return {name: [each for each in alone if each.drafters == (name,)] for name in names}


def by_position(ranking: Ranking) -> list[Standing]:
    """Each drafter at its longest fixed length if it has one, since the policy drafts far only when it is sure."""
    alone = [each for each in ranking.standings if len(each.drafters) == 1 and each.by_position]
    longest = {each.drafters: each for each in sorted(alone, key=lambda each: each.draft_len or 0)}
    return [longest[drafters] for drafters in sorted(longest)]
