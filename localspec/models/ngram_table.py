"""Embeddings of hashed n-grams. The table is tens of gigabytes, so it stays on disk, and the host reads its rows."""

from collections.abc import Sequence

import numpy as np

from localspec.gguf.dequantize import decode_rows
from localspec.models.weights import Weights
from localspec.program.operands import Ring, Vector

_TABLE = "per_layer_token_embd.weight"
_LONGEST, _MOST_HEADS = 8, 64


class NgramTable:
    """Each head hashes a token with the one before it, or the two before, and so on. It has its own range of rows."""

    def __init__(self, weights: Weights, rows: int, slots: int) -> None:
        self.longest, self._heads_each = (
            weights.size("ple.ngram_size", most=_LONGEST),
            weights.size("ple.heads_per_ngram", most=_MOST_HEADS),
        )
        self._separator, heads = weights.count("ple.eos_token_id"), (self.longest - 1) * self._heads_each
        size, entries = weights.size("embedding_length_per_layer_input"), weights.shape_of(_TABLE)[0]
        self._table = weights.tensor(_TABLE, entries, size)

        def listed(name: str, count: int) -> list[int]:
            values = weights.metadata.integers(key := weights.key(f"ple.{name}"))[:count]
            if len(values) < max(1, count) or min(values) < 0:
                raise weights.refusal(f"needs {count} numbers in {key}, and at least one, none of them negative")
            return values

        starts, sizes = listed("head_offsets", heads), listed("head_vocab_sizes", heads)
        if min(sizes) < 1 or max(map(sum, zip(starts, sizes, strict=True))) > entries:
            raise weights.refusal(f"has n-gram heads that are empty, or lie outside the {entries} rows of {_TABLE}")
        self._starts, self._sizes = np.array(starts, np.uint64), np.array(sizes, np.uint64)
        self._multipliers = np.array(listed("layer_multipliers", self.longest), np.uint64)
        decode_rows(self._table, np.zeros(1, int))  # so that a type with no decoder is refused at load
        self.ring = Ring.of("n-gram embeddings", rows, heads * size, slots)  # which holds those of the next pass

    def embeddings(self, tokens: Sequence[int], count: int) -> Vector:
        """Of the last `count` tokens. Before them come the `longest` - 1 that precede, or all if there are fewer."""
        padded = np.array([*[self._separator] * self.longest, *tokens], np.int64).astype(np.uint64)
        hashes, cut = padded[-count:] * self._multipliers[0], np.zeros(count, bool)
        orders = []
        for lag in range(1, self.longest):
            earlier = padded[-count - lag : -lag]
            cut |= earlier == self._separator  # no n-gram reaches across one
            hashes = hashes ^ np.where(cut, np.uint64(self._separator), earlier) * self._multipliers[lag]
            orders += [hashes] * self._heads_each
        rows = np.stack(orders, axis=1) % self._sizes + self._starts
        return decode_rows(self._table, rows.astype(np.int64).ravel()).reshape(count, -1)
