"""Hyper-connections: a block reads a gated mean of several residual streams, and adds its output to each."""

from localspec.models.blocks import Block
from localspec.models.weights import Weights
from localspec.program.operands import Tensor
from localspec.program.ops import Function
from localspec.program.recorder import Recorder

_MOST_STREAMS = 8


def stream_count(weights: Weights) -> int:
    return weights.size("hyper_connection.count", most=_MOST_STREAMS)


class HyperConnection:
    """Without a block it only mixes, and takes the place of the final RMSNorm."""

    def __init__(self, weights: Weights, stem: str, block: Block | None = None) -> None:
        self.block, self.streams, self.rank = block, stream_count(weights), weights.size("hyper_connection.low_rank")
        self.norm = weights.stream_norm(f"{stem}_norm", self.streams, weights.size("embedding_length"))
        wide = len(self.norm.weight)
        if block:
            parts = weights.stacked(
                f"{stem}_down_inject", {f"{stem}_down": self.rank, f"{stem}_inject": self.streams}, wide
            )
        else:
            parts = [weights.matrix(f"{stem}_down", self.rank, wide)]
        self.down = [matrix.times(1 / self.streams) for matrix in parts]
        self.up = weights.matrix(f"{stem}_up", wide, self.rank)

    def __call__(self, p: Recorder, x: Tensor) -> Tensor:
        assert self.block
        mixed, gates = self.mix(p, x)
        return p.add_to_streams(self.block(p, mixed, residual=False), self.streams, gates, x)

    def mix(self, p: Recorder, x: Tensor) -> tuple[Tensor, Tensor]:
        """The block's input, and rows that end with the gate of its output for each stream."""
        normed = p.normalize(x, self.norm, streams=self.streams)
        low_rank = p.project(normed, self.down)
        gates = p.project(p.columns(low_rank, range(self.rank), Function.SILU), self.up)
        return p.mix_streams(normed, self.streams, gates), low_rank
