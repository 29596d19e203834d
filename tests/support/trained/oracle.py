"""The trained files, and what a correct engine computes from them."""

from pathlib import Path

import numpy as np
import torch

from . import ablations, task
from .cache import load_models
from .dflash import masked_blocks
from .hybrid import one_row_later


class Trained:
    """Nothing is kept between calls. Sums run in float64, so a difference from an engine is the engine's rounding.

    Drafters are named as their files are. In every draft, `tokens[-1]` is the anchor: the newest token, which the
    target has not processed. Logits are float32 arrays.
    """

    prompts = staticmethod(task.prompts)
    continuation = staticmethod(task.continuation)

    def __init__(self, folder: Path):
        self.target = folder / "target.gguf"
        self.target_with_mtp = folder / "target_with_mtp.gguf"
        self.mtp_side = folder / "mtp_side.gguf"
        self.mtp_side_shared = folder / "mtp_side_shared.gguf"
        self.mtp_zeroed_hidden = folder / "mtp_zeroed_hidden.gguf"
        self.mtp_swapped_halves = folder / "mtp_swapped_halves.gguf"
        self.dflash1 = folder / "dflash1.gguf"
        self.dflash2 = folder / "dflash2.gguf"
        self.dflash2_zeroed_features = folder / "dflash2_zeroed_features.gguf"

        models = load_models(folder).double()
        self._target = models.target
        self._mtp_heads = {
            "mtp": models.mtp,
            "mtp_zeroed_hidden": ablations.zeroed_hidden(models.mtp),
            "mtp_swapped_halves": ablations.swapped_halves(models.mtp),
        }
        self._dflash_drafters = {
            "dflash1": models.dflash1,
            "dflash2": models.dflash2,
            "dflash2_zeroed_features": ablations.zeroed_features(models.dflash2),
        }

    def target_logits(self, tokens: list[int]) -> np.ndarray:
        """[len(tokens), vocabulary]"""
        hidden, _ = self._target(torch.tensor([tokens]))
        return self._target.output(hidden[0]).float().numpy()

    def mtp_draft(self, tokens: list[int], steps: int, which: str = "mtp") -> tuple[list[int], np.ndarray]:
        """A greedy chain: its ids, and its logits [steps, vocabulary]."""
        hidden, _ = self._target(torch.tensor([tokens]))
        return self._mtp_chain(which, tokens, hidden, steps)

    def dflash_draft(self, which: str, tokens: list[int], drafts: int) -> tuple[list[int], np.ndarray]:
        """One block of 1 + drafts slots: its ids, and its logits [drafts, vocabulary] before any selector."""
        _, layer_inputs = self._target(torch.tensor([tokens]))
        return self._dflash_block(which, tokens, layer_inputs, drafts)

    def acceptance(
        self, which: str, length: int, prompts: list[list[int]], replies: list[list[int]]
    ) -> tuple[int, int]:
        """(accepted, drafted), had the target's greedy `replies` been decoded with `length` drafts a round.

        A reply's first token comes from the prompt's pass, and no round drafts more than the reply has room for.
        """
        accepted = drafted = 0
        for prompt, reply in zip(prompts, replies, strict=True):
            text = prompt + reply
            hidden, layer_inputs = self._target(torch.tensor([text]))  # causal, so these serve every prefix
            known = len(prompt) + 1
            while (count := min(length, len(text) - known - 1)) > 0:
                if which in self._mtp_heads:
                    ids, _ = self._mtp_chain(which, text[:known], hidden, count)
                else:
                    ids, _ = self._dflash_block(which, text[:known], layer_inputs, count)
                agreed = next((slot for slot in range(count) if ids[slot] != text[known + slot]), count)
                accepted, drafted, known = accepted + agreed, drafted + count, known + agreed + 1
        return accepted, drafted

    def _mtp_chain(self, which, tokens, hidden, steps):
        states = one_row_later(hidden[:, : len(tokens) - 1])
        ids, logits = [], []
        for _ in range(steps):
            predicted = self._mtp_heads[which](self._target.token_embd(torch.tensor([tokens + ids])), states)[:, -1:]
            states = torch.cat([states, predicted], 1)
            logits.append(self._target.output(predicted[0, 0]))
            ids.append(int(logits[-1].argmax()))
        return ids, torch.stack(logits).float().numpy()

    def _dflash_block(self, which, tokens, layer_inputs, drafts):
        drafter, anchor, position = self._dflash_drafters[which], tokens[-1], len(tokens) - 1
        embeddings = self._target.token_embd(masked_blocks(torch.tensor([[anchor]]), drafts))
        hidden = drafter(embeddings, layer_inputs[:, :position], torch.tensor([[position]]))[0, 0]
        logits = self._target.output(hidden)
        ids = logits.argmax(-1).tolist() if drafter.selector is None else drafter.selector.walk(anchor, hidden, logits)
        return ids, logits.float().numpy()
