"""The KV cache with no device: a dictionary obeys its copy orders, and holds the prefix that made each value."""

import random

import pytest

from localspec.cache.kv_cache import KVCache
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS


class Memory:
    def __init__(self, pages, host_pages, slots=1, *, recurrent=False):
        self.layout = layout = CacheLayout(pages * PAGE_TOKENS, slots=slots)
        layout.add_layer(1, 16)
        if recurrent:
            layout.add_state("state", layout.page_bytes // 4)
        self.cache, self.device, self.copies = KVCache(layout, host_pages * layout.page_bytes), {}, []

    def obey(self, orders):
        self.copies += [order.direction for order in orders]
        for order in orders:
            if order.direction == "save":
                order.host.arrays = [self.device[region] for region in order.regions].copy
            else:
                self.device.update(zip(order.regions, order.host.arrays(), strict=True))
        assert self.cache.host_bytes <= self.cache.host_budget

    def admit(self, tokens, **options):
        self.obey(self.cache.allocate(sequence := CachedSequence(list(tokens), **options))[1])
        self.check(sequence)
        return sequence

    def compute(self, sequence, end):
        self.obey(self.cache.reserve(sequence, end))
        for index in range(sequence.cursor.num_computed // PAGE_TOKENS, -(-end // PAGE_TOKENS)):
            prefix = sequence.tokens[: min(end, (index + 1) * PAGE_TOKENS)]
            self.device |= dict.fromkeys(self.layout.page_regions(sequence.block_table[index]), prefix)
        self.device |= dict.fromkeys(self.layout.state_regions(sequence.slot, end), sequence.tokens[:end])
        sequence.cursor = Cursor(end, end)

    def check(self, sequence):
        end = sequence.cursor.num_computed
        for index in range(-(-end // PAGE_TOKENS)):
            length = min(end, (index + 1) * PAGE_TOKENS)
            for region in self.layout.page_regions(sequence.block_table[index]):
                assert self.device[region][:length] == sequence.tokens[:length]
        for region in self.layout.state_regions(sequence.slot, end) if end else ():
            assert self.device[region] == sequence.tokens[:end]

    def serve(self, tokens, **options):
        """Returns how much was cached."""
        sequence = self.admit(tokens, **options)
        cached = sequence.cursor.num_computed
        self.compute(sequence, len(tokens) - 1)
        self.cache.free(sequence)
        return cached


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def test_a_conversation_that_goes_on_moves_nothing():
    memory = Memory(8, 8)
    assert [memory.serve(text(0, length)) for length in (300, 700, 1500)] == [0, 299, 699]
    assert memory.copies == []


def test_running_sequences_share_full_pages_and_never_a_partial_one():
    memory = Memory(8, 8, slots=2)
    memory.serve(text(0, 601))
    first, second = (memory.admit([*text(0, 600), last, last]) for last in (1, 2))
    assert first.cursor == second.cursor == Cursor(600, 600) and first.slot != second.slot
    assert first.block_table[:2] == second.block_table[:2] and first.block_table[2] != second.block_table[2]
    assert [page.references for page in first.pages] == [2, 2, 1]


def test_pages_are_swapped_out_and_dropped_in_lru_order():
    memory = Memory(2, 4)
    for seed in (0, 1, 2, 0, 3):
        memory.serve(text(seed, 513))
    assert [memory.serve(text(seed, 513)) for seed in (3, 0, 1)] == [512, 512, 0]


def test_a_page_that_the_host_has_no_room_for_is_not_copied():
    memory = Memory(2, 0)
    assert [memory.serve(text(seed, 513)) for seed in (0, 1, 0)] == [0, 0, 0] and memory.copies == []


def test_a_recurrent_model_resumes_only_at_a_checkpoint_or_from_its_slot():
    memory = Memory(8, 8, recurrent=True)
    sequence = memory.admit(text(0, 900))
    memory.compute(sequence, 300)
    memory.obey(memory.cache.checkpoint(sequence))
    memory.compute(sequence, 899)
    memory.cache.free(sequence)
    assert memory.serve(text(0, 950)) == 899 and "load" not in memory.copies
    assert memory.serve(text(0, 800)) == 300


def test_a_swapped_sequence_keeps_its_pages_whatever_the_budget_and_nobody_writes_in_them():
    memory = Memory(3, 0, slots=2)
    memory.compute(swapped := memory.admit(text(0, 700)), 300)
    memory.cache.swap_out(swapped)
    assert memory.serve([*text(0, 300), 1, 1, 1]) == 300 and memory.serve(text(1, 768)) == 0
    memory.obey(memory.cache.swap_in(swapped))
    memory.compute(swapped, 400)
    memory.check(swapped)
    memory.cache.free(swapped)
    assert memory.serve(text(0, 700)) == 400


def test_skipping_the_cache_erases_nothing():
    memory = Memory(8, 8)
    assert [memory.serve(text(0, 600), cache_prompt=each) for each in (True, False, True)] == [0, 0, 599]


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(("slots", "host_pages"), [(1, 0), (1, 5), (3, 0), (3, 3), (3, 40)])
def test_no_sequence_ever_sees_anothers_pages_or_state(slots, host_pages, recurrent):
    rng, memory = random.Random(slots + host_pages), Memory(4 * slots, host_pages, slots, recurrent=recurrent)
    running, texts, hits = [], [[]], 0
    for number in range(4000):
        if len(running) < slots and (not running or rng.random() < 0.3):
            earlier = rng.choice(texts[-6:])
            kept = min(800, rng.choice([len(earlier), len(earlier), rng.randint(0, len(earlier)), 256]))
            texts.append([*earlier[:kept], *text(number, rng.choice([1, 2, 200]))])
            running.append(memory.admit(texts[-1], cache_prompt=rng.random() < 0.9))
            hits += running[-1].cursor.num_computed > 0
            continue
        sequence = rng.choice(running)
        left = len(sequence.tokens) - 1 - sequence.cursor.num_computed
        if rng.random() < (0.1 if sequence.swapped else 0.2):
            memory.obey((memory.cache.swap_in if sequence.swapped else memory.cache.swap_out)(sequence) or [])
        elif sequence.swapped and rng.random() < 0.95:
            continue
        elif left and not sequence.swapped and rng.random() < 0.9:
            memory.compute(sequence, sequence.cursor.num_computed + min(left, rng.choice([7, 128, 500])))
            if rng.random() < 0.4:
                memory.obey(memory.cache.checkpoint(sequence))
        else:
            running.remove(sequence)
            memory.cache.free(sequence)
        for each in (each for each in running if not each.swapped):
            memory.check(each)
    assert hits > 15
