"""The scheduler with no device and no model: the test moves the cursors, as the runner would."""

import random
from collections import Counter

import pytest
from support.replies import ScriptedDrafter

from localspec.cache.kv_cache import KVCache
from localspec.cache.sequence import Cursor
from localspec.engine.scheduler import Scheduler, Task
from localspec.engine.sequence import Sequence
from localspec.engine.time_sharing import CHUNK_SECONDS
from localspec.program.cache_layout import CacheLayout
from localspec.speculation.policy import Policy

END = 2
ROWS = 128
ROW_SECONDS, ROUND_SECONDS = 0.01, 0.05


def new_scheduler(
    *drafters, recurrent=False, slots=1, context=8192, host_bytes=1 << 30, length=3, rows=ROWS, **options
):
    layout = CacheLayout(context, slots=slots)
    layout.add_layer(1, 16)
    if recurrent:
        layout.add_state("state", 16)
    return Scheduler(KVCache(layout, host_bytes), Policy(fixed_length=length), list(drafters), rows, {END}, **options)


def sequence_of(tokens, max_tokens=1, **fields):
    return Sequence(list(tokens), max_tokens=max_tokens, sampling=None, constraints=None, output=None, **fields)


def seconds_of(work):
    return work.rows * ROW_SECONDS + (work.task is Task.DECODE) * ROUND_SECONDS


def ids_of(work):
    return [each.request_id for each in work.sequences]


def run(scheduler):
    """Yields each piece of work, and each checkpoint's position. Every round accepts nothing."""
    while work := scheduler.schedule():
        yield work
        for index, sequence in enumerate(work.sequences):
            if work.task in (Task.PREFILL, Task.DECODE):
                end = sequence.cursor.num_computed + (work.rows or 1 + work.choices[index].length)
                assert end <= len(sequence.block_table) * 256
                sequence.cursor.advance(end, end)
                sequence.commit([7] * (work.task is Task.DECODE))
                if work.task is Task.PREFILL:
                    scheduler.cache.publish(sequence)
                if scheduler.checkpoint_due(sequence):
                    scheduler.checkpoint(sequence)
                    yield sequence.cursor.num_computed
            elif work.task is Task.CATCH_UP:
                cursor = sequence.draft_cursors[work.choices[0].drafter.name]
                cursor.num_computed = min(cursor.num_computed + ROWS, sequence.cursor.num_computed)
            elif work.task is Task.SWAP_OUT:
                scheduler.swap_out(sequence)
            if work.task is Task.ABORT or not sequence.remaining:
                scheduler.finish(sequence)
        scheduler.free()
        scheduler.spent(work, seconds_of(work))
    assert not scheduler.has_requests


def works(scheduler, *sequences):
    for number, sequence in enumerate(sequences):
        scheduler.add(number, sequence)
    return (each for each in run(scheduler) if not isinstance(each, int))


def test_with_one_slot_requests_run_in_order_of_arrival():
    steps = works(new_scheduler(), sequence_of([5] * 201, 2), sequence_of([6]))
    assert [(*ids_of(work), work.task.name, work.rows) for work in steps] == [
        *[(0, "ADMIT", 0), (0, "PREFILL", 128), (0, "PREFILL", 72), (0, "DECODE", 0), (0, "DECODE", 0)],
        *[(1, "ADMIT", 0), (1, "DECODE", 0)],
    ]


def test_requests_join_and_leave_between_steps():
    steps = works(new_scheduler(slots=3), *(sequence_of([5 + index], n) for index, n in enumerate([4, 1, 2, 2, 1])))
    assert [ids_of(work) for work in steps if work.task is Task.DECODE] == [[0, 1, 2], [0, 2, 3], [0, 3, 4], [0]]


def test_a_waiting_request_is_aborted_at_once_and_a_running_one_keeps_its_prefill():
    scheduler = new_scheduler()
    steps = works(scheduler, *(sequence_of([5] * 500) for _ in range(3)))
    assert [next(steps).task for _ in range(2)] == [Task.ADMIT, Task.PREFILL]
    for number in (1, 0):
        scheduler.abort(number)
        work = next(steps)
        assert (work.task, ids_of(work)) == (Task.ABORT, [number])
    scheduler.abort(0)
    work = next(steps)
    assert (work.task, ids_of(work), work.sequences[0].cursor.num_computed) == (Task.ADMIT, [2], ROWS)


def test_a_recurrent_model_is_checkpointed_at_turns_at_intervals_and_before_its_reply():
    scheduler = new_scheduler(recurrent=True)
    scheduler.add(0, sequence_of([*[5] * 99, END, *[6] * 2500, END, 8, 9], 2100))
    assert [each for each in run(scheduler) if isinstance(each, int)] == [100, 2148, 2601, 2602, 2602 + 2048 - 15]


def test_a_round_drafts_no_more_than_the_reply_has_room_for_and_only_with_its_own_drafters():
    steps = works(
        new_scheduler(ScriptedDrafter(None, None)), sequence_of([5] * 255, 5), sequence_of([5], 2, drafters=[])
    )
    assert [work.choices[0].length for work in steps if work.task is Task.DECODE] == [3, 3, 2, 1, 0, 0, 0]


def test_a_fixed_length_gives_way_to_the_rows_of_a_step():
    scheduler = new_scheduler(ScriptedDrafter(None, None), slots=8, length=15)
    steps = works(scheduler, *(sequence_of([5 + index], 20) for index in range(8)))
    assert [each.length for each in next(work for work in steps if work.task is Task.DECODE).choices] == [7] * 8


def test_a_drafters_backlog_is_worked_off_a_pass_at_a_step_between_the_rounds_of_others():
    drafter = ScriptedDrafter(None, None)
    drafter.max_backlog_to_propose = 15
    steps = works(new_scheduler(drafter), sequence_of([5] * (2 * ROWS + 16), 2))
    assert [work.task.name for work in steps][4:] == ["CATCH_UP", "CATCH_UP", "DECODE", "DECODE"]
    steps = works(new_scheduler(drafter, slots=2), sequence_of([5] * (2 * ROWS), 99), sequence_of([6], 99, drafters=[]))
    next(work for work in steps if work.task is Task.CATCH_UP)
    plain, catch_up, drafted = (next(steps) for _ in range(3))
    assert (catch_up.task, ids_of(catch_up)) == (Task.CATCH_UP, [0])
    assert ids_of(plain) == ids_of(drafted) == [0, 1]
    assert (plain.choices[0].drafter, drafted.choices[0].drafter) == (None, drafter)


def test_no_drafter_catches_up_just_before_company_joins():
    drafter = ScriptedDrafter(None, None)
    drafter.max_backlog_to_propose = 15
    steps = works(new_scheduler(drafter, slots=2), sequence_of([5] * 100, 50), sequence_of([6] * 200, 50))
    tasks = [work.task for work in steps]
    first = tasks.index(Task.CATCH_UP)
    assert Task.DECODE in tasks[:first] and Task.PREFILL not in tasks[first:]


@pytest.mark.parametrize("chunks_before", [2, 3, 20])
def test_a_short_request_is_answered_during_a_long_prefill_which_gets_half_the_time(chunks_before):
    scheduler = new_scheduler(slots=4)
    steps = works(scheduler, sequence_of([5] * 4000))
    waited = seconds_of([next(steps) for _ in range(1 + chunks_before)][-1])
    assert waited <= CHUNK_SECONDS
    scheduler.add(1, sequence_of([6] * 41, 200))
    while (work := next(steps)).task is not Task.DECODE:
        waited += seconds_of(work)
    assert waited <= CHUNK_SECONDS + 40 * ROW_SECONDS
    seconds = Counter()
    while seconds.total() < 15:
        work = next(steps)
        seconds[work.task] += seconds_of(work)
    assert seconds[Task.PREFILL] == pytest.approx(seconds[Task.DECODE], abs=2 * CHUNK_SECONDS)


def test_short_prompts_that_arrive_together_get_a_first_token_at_once_and_then_decode_together():
    steps = works(new_scheduler(slots=4), *(sequence_of([5 + index] * 129, 100) for index in range(4)))
    rounds = [len(work.sequences) for work in steps if work.task is Task.DECODE]
    assert rounds[0] < 4 and rounds.count(4) >= 94


def test_a_stream_of_short_requests_does_not_starve_a_long_prefill():
    scheduler, seconds, number = new_scheduler(slots=4), 0, 0
    for work in works(scheduler, long := sequence_of([5] * 2000)):
        seconds += seconds_of(work)
        if work.task is Task.PREFILL:
            scheduler.add(number := number + 1, sequence_of([number + 9] * 60, 5))
        if not long.remaining or seconds > 200:
            break
    assert number > 20 and seconds < 3.2 * 2000 * ROW_SECONDS


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("own", [0, 40])
def test_subagents_that_arrive_together_prefill_their_common_prompt_once(recurrent, own):
    sequences = [sequence_of([*[5] * 3000, *[6 + index] * own], 80) for index in range(4)]
    prefilled, together = 0, []
    for work in works(new_scheduler(slots=4, recurrent=recurrent, context=5120), *sequences):
        prefilled += work.rows
        together = [each.block_table[:] for each in sequences] if len(work.sequences) == 4 else together
    assert prefilled == (3000 + 4 * (own - 1) if own else 2999)
    assert len({tuple(blocks[:11]) for blocks in together}) == 1 and len({blocks[11] for blocks in together}) == 4


def test_a_follower_takes_over_when_its_leader_is_aborted():
    scheduler = new_scheduler(slots=2, recurrent=True)
    steps = works(scheduler, sequence_of([5] * 1000), sequence_of([5] * 1000))
    prefilled = sum(next(steps).rows for _ in range(4))
    scheduler.abort(0)
    assert prefilled + sum(work.rows for work in steps) == 999


def test_a_request_that_skips_the_cache_waits_for_nobody():
    steps = works(new_scheduler(slots=2), sequence_of([5] * 1000), sequence_of([5] * 1000, cache_prompt=False))
    assert [next(steps).task for _ in range(2)] == [Task.ADMIT] * 2


def test_when_the_pool_runs_out_the_youngest_is_swapped_out_and_the_oldest_may_take_all():
    steps = works(new_scheduler(slots=2, context=1024, host_bytes=0), sequence_of([5], 1023), sequence_of([6], 1023))
    tasks = [(work.task.name, *ids_of(work)) for work in steps]
    assert list(dict.fromkeys(tasks)) == [
        *[("ADMIT", 0), ("ADMIT", 1), ("DECODE", 0, 1), ("SWAP_OUT", 1), ("DECODE", 0), ("SWAP_IN", 1), ("DECODE", 1)]
    ]
    assert tasks.count(("SWAP_OUT", 1)) == 1 and ("PREFILL", 1) not in tasks


def test_a_small_request_overtakes_a_large_one_that_does_not_fit_but_never_delays_it():
    def order(large, small):
        sequences = sequence_of([5] * 1200, 50), sequence_of([6] * large, 5), sequence_of([7] * small, 200)
        steps = works(new_scheduler(slots=3, context=2048), *sequences)
        return [ids_of(work)[0] for work in steps if work.task is Task.ADMIT]

    assert order(1500, 10) == [0, 2, 1]
    assert order(2000, 10) == [0, 1, 2]


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_under_endless_arrivals_in_a_small_pool_everybody_finishes(recurrent, seed):
    rng, scheduler = (
        random.Random(seed),
        new_scheduler(slots=4, context=2048, recurrent=recurrent, host_bytes=seed << 16),
    )
    sequences, tasks = [], Counter()

    def arrive():
        prompt = [*[5] * rng.choice([0, 300, 700]), *[9 + len(sequences)] * rng.choice([1, 30, 1300])]
        sequences.append(sequence_of(prompt, min(2048 - len(prompt), rng.choice([1, 700, 1200]))))
        scheduler.add(len(sequences), sequences[-1])

    arrive()
    for work in works(scheduler):
        tasks[work.task] += 1
        while len(sequences) < 50 and sum(each.remaining > 0 and not each.aborted for each in sequences) < 6:
            arrive()
        if rng.random() < 0.001:
            scheduler.abort(rng.randint(len(sequences) - 6, len(sequences)))
    assert all(each.aborted or not each.remaining for each in sequences) and tasks[Task.SWAP_IN] > 0
    assert scheduler.cache.pages.num_available == 8 and scheduler.cache.host_bytes <= seed << 16


def test_commit_rolls_each_model_back_to_what_it_got_right():
    def cursors(tokens, scored):
        sequence = sequence_of([5] * 10, cursor=Cursor(14, 9), draft_cursors={"ahead": Cursor(13, 9), "idle": Cursor()})
        sequence.commit(tokens, scored)
        return [each.num_computed for each in (sequence.cursor, *sequence.draft_cursors.values())]

    assert cursors([1, 2, 3, 4, 5], 4) == [14, 13, 0]
    assert cursors([1, 2], 4) == [11, 11, 0]
    assert cursors([1, 2, 3], 2) == [12, 11, 0]  # the draft stopped after two steps
    assert cursors([], 0) == [9, 9, 0]  # the round failed


def test_whole_chunks_are_cut_neither_for_time_nor_at_old_turns():
    scheduler = new_scheduler(recurrent=True, slots=2, context=16_384, rows=4096, whole_chunks=True)
    prompt = [*[5] * 99, END] * 101 + [5] * 4
    chunks = [work.rows for work in works(scheduler, sequence_of(prompt)) if work.task is Task.PREFILL]
    assert chunks == [100, 4096, 4096, 1708, 100, 3]
