"""Settles and checks a request's sampler settings, and puts them in the form that the device reads."""

import math
import secrets
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from localspec.backends.device import Device
from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError
from localspec.hub.sampler_settings import LARGEST_COUNT, NO_SEED, SAMPLER_SETTINGS, missed_bound
from localspec.program.step_buffers import CONTROL, TOP_LOGPROBS, Sampler, StopRule

_LARGEST_BIAS = 1e6


class SamplerSetup:
    """One reply's settings. Making it checks them, and touches no device."""

    def __init__(
        self, sampler: Sampler, asked: Sampling, defaults: Mapping[str, float], banned: Collection[int] = ()
    ) -> None:
        self._sampler = sampler
        self._control = control = np.zeros(1, CONTROL)
        for name, setting in SAMPLER_SETTINGS.items():
            value = defaults.get(name, setting.default) if getattr(asked, name) is None else getattr(asked, name)
            if bound := missed_bound(value, setting.low, setting.high):
                raise LocalspecError(f"The sampler setting {name} must be {bound}, not {value}.")
            if name == "seed":
                self._seed = None if value == NO_SEED else int(value)
            elif name == "repeat_last_n":
                control["repeat_window"] = window = LARGEST_COUNT if value < 0 else value
                # llama.cpp's default is for the repeat penalty. OpenAI's two count the whole reply unless told not to.
                is_set = asked.repeat_last_n is not None or name in defaults
                control["reply_window"] = window if is_set else LARGEST_COUNT
            else:
                control[name] = value
        self._bias = dict(asked.logit_bias) | dict.fromkeys(banned, -math.inf)
        for token, bias in self._bias.items():
            if not 0 <= token < sampler.vocabulary:
                raise LocalspecError(f"The logit bias names token {token}, but ids end at {sampler.vocabulary - 1}.")
            if not (abs(bias) <= _LARGEST_BIAS or bias == -math.inf):
                raise LocalspecError(f"The logit bias of token {token} must be -inf or within a million, not {bias}.")
        control["seeded"], control["biased"], control["forced"] = self._seed is not None, bool(self._bias), -1

    def report_top(self, count: int) -> None:
        if not 0 <= count <= TOP_LOGPROBS:
            raise LocalspecError(f"The number of top log-probabilities must be from 0 to {TOP_LOGPROBS}, not {count}.")
        self._control["top_logprobs"] = count

    def constrain(self, forced: Sequence[int], *, masked: bool) -> None:
        """From the next round on, the first rows must give these tokens, and the others obey their masks or not."""
        rows = self._control["forced"][0]
        rows[:] = -1
        rows[: len(forced)] = forced[: len(rows)]
        self._control["masked"] = masked

    def start_reply(self, device: Device, position: int) -> None:
        """`position` is that of the reply's first token."""
        self._control["reply_start"] = position
        if self._bias:
            dense = np.zeros(self._sampler.vocabulary, np.float32)
            dense[list(self._bias)] = list(self._bias.values())
            device.write(self._sampler.bias, dense)

    def start_round(self, device: Device, anchor: int, *, certain_drafts: bool, rule: StopRule | None = None) -> None:
        # Without a seed the key is new each round, so a position that is drafted twice never meets the same noise.
        self._control["key"] = secrets.randbits(64) if self._seed is None else self._seed
        self._control["anchor"], self._control["certain_drafts"] = anchor, certain_drafts
        for name, values in vars(rule or StopRule()).items():
            self._control[name] = 0
            self._control[name][0, : len(values)] = values
        device.write(self._sampler.control, self._control)
