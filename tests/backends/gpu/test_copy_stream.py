"""Pages and checkpoints cross on a stream of their own, which the emulator interleaves with the passes' at random."""

import numpy as np
import pytest
from support.disk_cache import END
from support.replies import open_engine, reply

from localspec.backends.choice import one_card
from localspec.backends.gpu.runtime import copy_stream
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.copy_stream import CopyStream
from localspec.engine.requests import Request


@pytest.mark.parametrize("seed", range(4))
def test_copies_of_any_size_keep_their_order_with_each_other_and_with_the_passes(card, monkeypatch, seed):
    """A fill stands for a pass. The ring is far smaller than what is under way."""
    monkeypatch.setattr(copy_stream, "SEGMENT_BYTES", 1024)
    rng, size, found = np.random.default_rng(seed), 6000, one_card(card, print)
    with open_driver(found.kind, found.index) as driver:
        stream, address, model, downloads = (
            CopyStream(driver, 2048),
            driver.allocate(size),
            np.zeros(size, np.uint8),
            [],
        )
        driver.zero(address, size)
        for _ in range(300):
            start, end = sorted(rng.integers(size + 1, size=2).tolist())
            match rng.integers(7):
                case 0 | 1:
                    model[start:end] = rng.integers(256, size=end - start)
                    stream.upload([(address + start, model[start:end])])
                case 2 | 3:
                    out = np.empty(end - start, np.uint8)
                    downloads.append((stream.download([(address + start, out)]), out, model[start:end].copy()))
                case 4 | 5:
                    stream.join()
                    driver.zero(address + start, end - start)
                    model[start:end] = 0
                case _:
                    stream.join()
                    driver.synchronize()
                    stream.note_idle()
        stream.join()
        driver.synchronize()
        stream.note_idle()
        for wait, out, expected in downloads:
            wait()
            assert np.array_equal(out, expected)


def test_a_checkpoint_costs_no_wait_and_no_allocation(emulator, new_gpu, hybrid, words):
    with open_engine(hybrid, "mtp", on=new_gpu(), draft_len=2) as engine:
        reply(engine, words(5), max_tokens=1)
        engine.add_request(0, sequence := engine.prepare(Request([*words(40), END] * 4 + words(3))))
        engine.step()
        before, steps = emulator.counters, 0
        while sequence.num_to_prefill:
            steps += bool(engine.step())
        after, size = emulator.counters, engine.scheduler.cache.layout.checkpoint_bytes
    assert after.downloaded - before.downloaded == steps * size and steps == 5
    assert after.waits - before.waits == steps  # each chunk's own
    assert after.allocations == before.allocations
