"""Any number of ranks, each a reference device on a thread of its own, must give the whole model's replies."""

import functools
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from support.replies import open_engine, reply
from support.tiny_models import make_gguf

from localspec.backends.capacity import Capacities
from localspec.backends.device import Device
from localspec.backends.placement import SplitOptions
from localspec.backends.reference import device as reference
from localspec.engine.loading.planning import record_model
from localspec.engine.loading.sources import open_files
from localspec.engine.requests import EngineOptions, Sampling
from localspec.program import ops
from localspec.program.operands import Buffer
from localspec.program.parallel.sharding import IndivisibleError, Shard, Sharding
from localspec.program.parallel.tensor_parallel import split_tensors
from localspec.program.planner import plan_memory

# Five KV heads and five blocks a row, which neither three ranks nor four share evenly.
_DENSE = {"hidden_size": 80, "intermediate_size": 160, "num_attention_heads": 10, "num_key_value_heads": 5}
_DENSE |= {"head_dim": 32, "num_hidden_layers": 4}
SHAPES = {
    "llama": _DENSE | {"mlp_bias": True, "attention_bias": True},
    "qwen35moe": _DENSE
    | {"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 160, "mtp": True},
    # Fewer KV heads than ranks, with a sink for each query head.
    "gpt-oss": {
        "hidden_size": 96,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "head_dim": 32,
        "num_hidden_layers": 4,
    },
}
DRAFTERS = {"llama": "none", "gpt-oss": "none", "qwen35moe": "mtp"}
SEEDED = Sampling(temperature=1, seed=4, logit_bias=dict.fromkeys(range(3, 7), 8.0))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda family: make_gguf(tmp_path_factory.mktemp(family), family, "F32", **SHAPES[family]))


@pytest.fixture(autouse=True)
def collectives(monkeypatch):
    """The collectives of ops.py, over a queue for each pair of ranks."""
    queues = {(source, destination): SimpleQueue() for source in range(4) for destination in range(4)}

    def everyones(op, frame):
        for peer in range(op.shard.world):
            queues[op.shard.rank, peer].put(frame.tensors[op.x])
        return [queues[peer, op.shard.rank].get(timeout=60) for peer in range(op.shard.world)]

    def all_reduce(op, frame):
        total = functools.reduce(torch.add, everyones(op, frame))
        frame.tensors[op.out] = frame.tensors[op.add_to] + total if op.add_to else total

    def all_gather(op, frame):
        parts = everyones(op, frame)
        assert tuple(part.shape[1] for part in parts) == op.widths
        frame.tensors[op.out] = torch.cat(parts, dim=1)

    def send(op, frame):
        sent = frame.buffers[op.x].copy() if isinstance(op.x, Buffer) else frame.tensors[op.x]
        queues[op.shard.rank, op.destination].put(sent)

    def receive(op, frame):
        sent = queues[op.source, op.shard.rank].get(timeout=60)
        if isinstance(op.out, Buffer):
            frame.buffers[op.out][:] = sent
        else:
            frame.tensors[op.out] = sent

    for op, function in {ops.AllReduce: all_reduce, ops.AllGather: all_gather, ops.Send: send}.items():
        monkeypatch.setitem(reference._FUNCTIONS, op, function)
    monkeypatch.setitem(reference._FUNCTIONS, ops.Receive, receive)
    yield
    assert all(queue.empty() for queue in queues.values())


class ReferenceCluster(Device):
    description, threads = "reference ranks", 1

    def __init__(self, split, world):
        self.split_options = SplitOptions(split, [1] * world)
        self.ranks = [reference.ReferenceDevice("cpu", 1) for _ in range(world)]

    def capacities(self):
        return Capacities([replace(each.capacities().ranks[0], memory=str(i)) for i, each in enumerate(self.ranks)])

    def load(self, placement, progress):
        self.shards = placement.shards
        for rank, programs in zip(self.ranks, self.shards.programs, strict=True):
            rank.load_programs(list(programs.values()))

    def run(self, program, *arguments):
        with ThreadPoolExecutor(len(self.ranks)) as pool:
            ranks = zip(self.ranks, self.shards.programs, strict=True)
            passes = [pool.submit(rank.run, own[program], *arguments) for rank, own in ranks]
        return [each.result() for each in passes][-1]

    def write(self, buffer, values, start=0):
        for rank, (part, own) in zip(self.ranks, self.shards.scatter(buffer, values), strict=True):
            if part in rank.arrays:
                rank.write(part, own, start)

    def read_many(self, regions):
        def read(buffer, *rows):
            if buffer in self.shards.parts:
                return np.hstack([self.ranks[rank].read(part, *rows) for rank, part in self.shards.gather(buffer)])
            return [rank for rank in self.ranks if buffer in rank.arrays][-1].read(buffer, *rows)

        return [read(*region) for region in regions]

    def copy_to_host(self, regions):
        return self.read_many(regions).copy

    def copy_from_host(self, regions, arrays):
        for (buffer, start, _), values in zip(regions, arrays, strict=True):
            self.write(buffer, values, start)

    def arithmetic(self, *, drafting=False):
        return [rank.arithmetic() for rank in self.ranks]

    def for_vision(self, placement):
        raise NotImplementedError

    def close(self):
        for rank in self.ranks:
            rank.close()


@functools.cache
def conversation(path, draft, split=None, world=1):
    """A reply, and the same after another prompt has pushed its KV cache and state out to the host."""
    device, prompt = ReferenceCluster(split, world), list(range(3, 23))
    options = {"context": 256, "cache_type_k": "f32", "cache_type_v": "f32", "draft_len": 2 * (draft != "none") or None}
    with open_engine(path, draft, on=device, **options) as engine:
        assert all(plan_memory(list(own.values())).matrices for own in device.shards.programs)
        first, _, again = (reply(engine, each, SEEDED, 6) for each in (prompt, [50, 51], prompt))
    assert again.timings.cache_n == 19
    return [*first.ids, *again.ids], [*first.logprobs, *again.logprobs], first.timings.draft_n_accepted


@pytest.mark.parametrize("world", [3, 4])
@pytest.mark.parametrize("split", ["tensor", "layer"])
@pytest.mark.parametrize("family", SHAPES)
def test_the_ranks_together_give_the_whole_models_replies(model, family, split, world):
    ids, logprobs, accepted = conversation(model(family), DRAFTERS[family], split, world)
    whole_ids, whole_logprobs, whole_accepted = conversation(model(family), DRAFTERS[family])
    assert (ids, accepted) == (whole_ids, whole_accepted)
    np.testing.assert_allclose(logprobs, whole_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_the_shards_cover_each_weight_and_buffer_once(model, world):
    options = EngineOptions(str(model("qwen35moe")), draft="mtp")
    programs = record_model(options, open_files(options), 256, 32)
    shards, holders = split_tensors(programs.all, world), defaultdict(Counter)
    for own in shards.programs:
        for source in plan_memory(list(own.values())).matrices:
            columns = [column for run in source.columns or [range(source.inputs)] for column in run]
            holders[source.tensor].update((row, column) for row in source.rows for column in columns)
    assert holders.keys() == {source.tensor for source in plan_memory(programs.all).matrices}
    for tensor, counts in holders.items():
        replicated = "gate_inp" in tensor.name
        assert len(counts) == tensor.shape[-2] * tensor.shape[-1], tensor.name
        assert set(counts.values()) == {world if replicated else 1}, tensor.name
    for buffer in (*programs.layout.paged, *programs.layout.states):
        assert sum(part.buffer.size_bytes for part in shards.parts[buffer]) == buffer.size_bytes


def test_a_rank_owns_whole_granules_in_every_section():
    sharding = Sharding("heads", 100, (2, 1), granule=32)
    assert [sharding.owned(Shard(rank, 4)) for rank in range(4)] == [
        range(first, min(first + 32, 100)) for first in (0, 32, 64, 96)
    ]
    assert sharding.columns(Shard(1, 3)) == (range(64, 128), range(232, 264))
    with pytest.raises(IndivisibleError, match="Too few heads to share among 5 cards: only 4"):
        sharding.owned(Shard(0, 5))


def test_fewer_granules_than_ranks_are_refused_however_many_units_they_hold():
    with pytest.raises(IndivisibleError, match="Too few panels to share among 4 cards: only 3"):
        Sharding("panels", 192, granule=64, gathered=True).owned(Shard(0, 4))


def test_ranks_that_share_a_kv_head_share_out_its_query_heads_evenly():
    sharding = Sharding("KV heads", 2, (60, 10, 10), queries=6, replicated=2)
    assert [sharding.owned_queries(Shard(rank, 3)) for rank in range(3)] == [range(3), range(3, 6), range(6, 12)]
    assert sharding.columns(Shard(3, 4)) == (range(90, 120), range(130, 140), range(150, 160))
    with pytest.raises(IndivisibleError, match="Too few KV heads to share among 4 cards: only 1"):
        replace(sharding, units=1).owned(Shard(0, 4))
