"""The scheduler with no device and no model: the test moves the cursors, as the runner would."""

from support.replies import ScriptedDrafter

from localspec.cache.kv_cache import KVCache
from localspec.cache.sequence import Cursor
from localspec.engine.scheduler import Scheduler, Task
from localspec.engine.sequence import Sequence
from localspec.program.cache_layout import CacheLayout
from localspec.speculation.policy import Policy

END = 2
ROWS = 128


def new_scheduler(*drafters, recurrent=False):
    layout = CacheLayout(8192)
    layout.add_layer(1, 16)
    if recurrent:
        layout.add_state("state", 16)
    return Scheduler(KVCache(layout, 1 << 30), Policy(fixed_length=3), list(drafters), ROWS, {END})


def sequence_of(tokens, max_tokens=1, **fields):
    return Sequence(list(tokens), max_tokens=max_tokens, sampling=None, constraints=None, output=None, **fields)


def run(scheduler):
    """Yields each piece of work, and each checkpoint's position. Every round accepts nothing."""
    while work := scheduler.schedule():
        yield work
        sequence = work.sequence
        if work.task in (Task.PREFILL, Task.DECODE):
            end = sequence.cursor.num_computed + (work.rows or 1 + work.choice.length)
            assert end <= len(sequence.block_table) * 256
            sequence.cursor.advance(end, end)
            sequence.commit([7] * (work.task is Task.DECODE))
            if scheduler.checkpoint_due(sequence):
                scheduler.checkpoint(sequence)
                yield sequence.cursor.num_computed
        elif work.task is Task.CATCH_UP:
            cursor = sequence.draft_cursors[work.choice.drafter.name]
            cursor.num_computed = min(cursor.num_computed + ROWS, sequence.cursor.num_computed)
        if work.task is Task.ABORT or sequence.num_generated == sequence.max_tokens:
            scheduler.finish(sequence)
            scheduler.free()


def works(scheduler):
    return (each for each in run(scheduler) if not isinstance(each, int))


def test_requests_run_one_at_a_time_in_order_of_arrival():
    scheduler = new_scheduler()
    scheduler.add(9, sequence_of([5] * 201, 2))
    scheduler.add(4, sequence_of([6]))
    assert [(work.sequence.request_id, work.task.name, work.rows) for work in works(scheduler)] == [
        *[(9, "ADMIT", 0), (9, "PREFILL", 128), (9, "PREFILL", 72), (9, "DECODE", 0), (9, "DECODE", 0)],
        *[(4, "ADMIT", 0), (4, "DECODE", 0)],
    ]
    assert not scheduler.has_requests


def test_a_waiting_request_is_aborted_at_once_and_a_running_one_keeps_its_prefill():
    scheduler, prompt = new_scheduler(), [5] * 500
    for number in range(3):
        scheduler.add(number, sequence_of(prompt))
    steps = works(scheduler)
    assert [next(steps).task for _ in range(2)] == [Task.ADMIT, Task.PREFILL]
    for number in (1, 0):
        scheduler.abort(number)
        work = next(steps)
        assert (work.task, work.sequence.request_id) == (Task.ABORT, number)
    scheduler.abort(0)
    work = next(steps)
    assert (work.task, work.sequence.request_id, work.sequence.cursor.num_computed) == (Task.ADMIT, 2, ROWS)


def test_a_recurrent_model_is_checkpointed_at_turns_at_intervals_and_before_its_reply():
    scheduler = new_scheduler(recurrent=True)
    scheduler.add(0, sequence_of([*[5] * 99, END, *[6] * 2500, END, 8, 9], 2100))
    assert [each for each in run(scheduler) if isinstance(each, int)] == [100, 2148, 2601, 2602, 2602 + 2048 - 15]


def test_a_round_drafts_no_more_than_the_reply_has_room_for_and_only_with_its_own_drafters():
    scheduler = new_scheduler(ScriptedDrafter(None, None))
    scheduler.add(0, sequence_of([5] * 255, 5))
    scheduler.add(1, sequence_of([5], 2, drafters=[]))
    assert [work.choice.length for work in works(scheduler) if work.task is Task.DECODE] == [3, 3, 2, 1, 0, 0, 0]


def test_a_drafters_backlog_is_worked_off_a_pass_at_a_step():
    drafter = ScriptedDrafter(None, None)
    drafter.max_backlog_to_propose = 15
    (scheduler := new_scheduler(drafter)).add(0, sequence_of([5] * (2 * ROWS + 16), 2))
    assert [work.task.name for work in works(scheduler)][4:] == ["CATCH_UP", "CATCH_UP", "DECODE", "DECODE"]


def test_commit_rolls_each_model_back_to_what_it_got_right():
    def cursors(tokens, scored):
        sequence = sequence_of([5] * 10, cursor=Cursor(14, 9), draft_cursors={"ahead": Cursor(13, 9), "idle": Cursor()})
        sequence.commit(tokens, scored)
        return [each.num_computed for each in (sequence.cursor, *sequence.draft_cursors.values())]

    assert cursors([1, 2, 3, 4, 5], 4) == [14, 13, 0]
    assert cursors([1, 2], 4) == [11, 11, 0]
    assert cursors([1, 2, 3], 2) == [12, 11, 0]  # the draft stopped after two steps
    assert cursors([], 0) == [9, 9, 0]  # the round failed
