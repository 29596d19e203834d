"""Simulates the cache of experts on a model's routing, with the policy of kernels/gpu/expert_cache.h."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.backends.gpu.calls import constant
from localspec.backends.gpu.lowering.expert_cache import MOST_PREFETCHED

Counts = NDArray[np.int64]  # [layer]
_HEAT_KEPT, _VOTE_HEAT = np.float32(0.9), np.float32(16)


class RoutedPass(NamedTuple):
    decoding: bool
    tokens: NDArray[np.int32]  # [row]
    chosen: NDArray[np.int64]  # [layer, row, used]. Prefill may leave out the last layer


class Traffic(NamedTuple):
    """Distinct experts, of one pass."""

    hits: Counts
    misses: Counts
    prefetched: Counts


class SimulatedCache:
    def __init__(self, layers: int, experts: int, slots: int, *, prefetch: bool) -> None:
        self._experts, self._prefetch = experts, prefetch
        self._heat = np.zeros((layers, experts), np.float32)
        self._occupants = np.full((layers, slots), experts)  # one past the last expert stands for an empty slot
        self._history: list[dict[int, tuple[int, list[int]]]] = [{} for _ in range(layers)]

    def run(self, routed: RoutedPass) -> Traffic:
        layers, tokens = len(routed.chosen), routed.tokens.tolist()
        prefetched = self._guess(tokens) if self._prefetch and routed.decoding else np.zeros(layers, np.int64)
        rows = np.array([np.bincount(each.ravel(), minlength=self._experts) for each in routed.chosen])
        resident, needed = self._resident()[:layers], rows > 0
        if routed.decoding:
            self._heat = self._heat * _HEAT_KEPT + needed
            self._admit(np.select([resident & needed, resident | needed], [np.inf, self._heat], -1), self._experts)
        else:
            self._admit(np.select([resident, needed], [np.inf, rows], -1), self._experts)
        if self._prefetch:
            entries = [token % constant("HISTORY_TOKENS") for token in tokens]
            for history, chosen in zip(self._history, routed.chosen.tolist(), strict=False):
                history.update(zip(entries, zip(tokens, chosen, strict=True), strict=True))
        return Traffic((needed & resident).sum(1), (needed & ~resident).sum(1), prefetched)

    def _guess(self, tokens: list[int]) -> Counts:
        votes = np.zeros_like(self._heat)
        for own, history in zip(votes, self._history, strict=True):
            for token in tokens:
                remembered, experts = history.get(token % constant("HISTORY_TOKENS"), (None, []))
                own[experts] += remembered == token
        return self._admit(
            np.where(self._resident() | (votes > 0), self._heat + _VOTE_HEAT * votes, -1), MOST_PREFETCHED
        )

    def _resident(self) -> NDArray[np.bool_]:
        resident = np.zeros((len(self._heat), self._experts + 1), bool)
        np.put_along_axis(resident, self._occupants, True, axis=1)
        return resident[:, :-1]

    def _admit(self, priorities: NDArray[np.float64], most: int) -> Counts:
        """Of the first layers' experts. One that is absent and not wanted has -1, as an empty slot does."""
        occupants, count = self._occupants[: len(priorities)], min(most, self._occupants.shape[1])
        claims = np.where(self._resident()[: len(priorities)], -1, priorities)
        holds = np.take_along_axis(np.c_[priorities, np.full(len(priorities), -1)], occupants, 1)
        newcomers, victims = (np.argsort(keys, 1, kind="stable")[:, :count] for keys in (-claims, holds))
        admitted = np.take_along_axis(holds, victims, 1) < np.take_along_axis(claims, newcomers, 1)
        occupants[np.nonzero(admitted)[0], victims[admitted]] = newcomers[admitted]
        counts: Counts = admitted.sum(1)
        return counts
