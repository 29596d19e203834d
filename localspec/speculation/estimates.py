"""Running estimates of acceptance. Old evidence fades, so no early judgement lasts for ever."""


class AcceptanceRate:
    """How often one kind of draft is accepted: recent outcomes, which a prior joins as a few of the oldest."""

    PRIOR_WEIGHT = 4.0  # in outcomes
    KEPT_PER_OUTCOME = 0.97
    KEPT_PER_IDLE_TOKEN = 0.998  # sets what retrying a useless drafter costs: about 0.6% of the time

    def __init__(self) -> None:
        self._hits = self._tries = 0.0
        self._prior_weight = self.PRIOR_WEIGHT

    def estimate(self, prior: float) -> float:
        return (self._hits + self._prior_weight * prior) / (self._tries + self._prior_weight)

    def observe(self, hit: float) -> None:
        self._hits = self._hits * self.KEPT_PER_OUTCOME + hit
        self._tries = self._tries * self.KEPT_PER_OUTCOME + 1
        self._prior_weight *= self.KEPT_PER_OUTCOME

    def fade(self, idle_tokens: float) -> None:
        """Drifts back to the prior, which is hopeful. That is what gets a paused drafter tried again."""
        kept = self.KEPT_PER_IDLE_TOKEN**idle_tokens
        self._hits *= kept
        self._tries *= kept
        self._prior_weight += (1 - kept) * (self.PRIOR_WEIGHT - self._prior_weight)


class Trust:
    """Scales down the probabilities of a drafter that has only ever missed, as it may not fit its target at all."""

    PRIOR_ODDS = 9.0
    MISS_PROBABILITY = 0.4  # of a first draft, from a drafter that fits
    MISSES_KEPT_PER_IDLE_TOKEN = 0.99

    def __init__(self) -> None:
        self._misses, self._has_hit = 0.0, False

    @property
    def doubted(self) -> bool:
        return self._misses > 0 and not self._has_hit

    def estimate(self) -> float:
        odds = self.PRIOR_ODDS * self.MISS_PROBABILITY**self._misses
        return (1 + 1 / self.PRIOR_ODDS) * odds / (odds + 1) if self.doubted else 1

    def observe(self, hit: bool) -> None:
        self._misses, self._has_hit = self._misses + 1, self._has_hit or hit

    def fade(self, idle_tokens: float) -> None:
        self._misses *= self.MISSES_KEPT_PER_IDLE_TOKEN**idle_tokens
