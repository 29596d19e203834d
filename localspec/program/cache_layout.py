"""The pages that every attention layer of every loaded model is cut into."""

import numpy as np
from gguf import GGMLQuantizationType

from localspec.errors import LocalspecError
from localspec.program.operands import PAGE_TOKENS, Buffer, Cache, row_bytes

CACHE_TYPES = {"f32": GGMLQuantizationType.F32, "f16": GGMLQuantizationType.F16}


class CacheLayout:
    """Page n means the same positions in every layer, so one table serves them all."""

    def __init__(self, context: int, key_type: str = "f16", value_type: str = "f16") -> None:
        self.pages = -(-context // PAGE_TOKENS)
        self.page_table = Buffer("page table", np.dtype(np.int32), (self.pages,))
        self.paged: list[Buffer] = []
        self._types = _cache_type(key_type), _cache_type(value_type)

    @property
    def bytes_per_token(self) -> int:
        return sum(buffer.shape[1] for buffer in self.paged) // PAGE_TOKENS

    def add_layer(self, heads: int, head_size: int) -> Cache:
        keys, values = (
            Buffer(name, np.dtype(np.uint8), (self.pages, PAGE_TOKENS * heads * row_bytes(kind, head_size)))
            for name, kind in zip(("keys", "values"), self._types, strict=True)
        )
        self.paged += [keys, values]
        return Cache(self.page_table, keys, values, *self._types, heads, head_size)


def _cache_type(name: str) -> GGMLQuantizationType:
    if name.lower() not in CACHE_TYPES:
        raise LocalspecError(f"Unknown cache type {name!r}. Use one of: {', '.join(CACHE_TYPES)}.")
    return CACHE_TYPES[name.lower()]
