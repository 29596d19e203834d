"""The time of a launch's work, at one set of rates."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.cost_model.machine_code import groups_a_pair
from localspec.cost_model.rates import INFINITY_CACHE_BYTES, L2_BYTES, PAIR_SIMDS, PAIR_UNITS, PAIRS, Rates
from localspec.cost_model.tracing.binding import Home
from localspec.cost_model.tracing.flow import flow_of
from localspec.cost_model.tracing.instructions import LANES
from localspec.cost_model.tracing.launch import Work
from localspec.cost_model.tracing.wave import Use
from localspec.cost_model.tracing.workgroup import Workgroup

_IDLE_SHARE = 0.05  # of the busiest workgroup's cycles, below which one counts as exiting at once
_GEMM_LOAD = 0.5  # the share of the time in WMMA from which the clock is a GEMM's
_SCALAR_LINE_BYTES, _OPERATIONS_A_CYCLE = 64, 1024  # of one SIMD, in 8-bit WMMA


@dataclass
class Bytes:
    """By where they come from, or go to."""

    read: float = 0  # from the card's memory
    written: float = 0
    infinity_cache: float = 0
    l2: float = 0  # all that pass through it, re-reads included
    bus: float = 0


@dataclass(frozen=True)
class Timed:
    seconds: float
    bounds: dict[str, float]  # the seconds that each resource would take alone. "waits" is waves' own time
    exposed_waits: float  # for memory, of the longest wave
    waves: float  # that a SIMD holds at once


@dataclass
class _Wave:
    """Seconds of a wave that has its SIMD to itself."""

    total: float = 0
    in_step: float = 0  # stalled while the other waves of its workgroup are too
    unstreamed: float = 0  # before its first byte from the card's memory arrives, and after its last
    exposed_waits: float = 0


def resident_groups(work: Work) -> int:
    return PAIRS * groups_a_pair(work.launch.kernel, work.launch.threads // LANES)


def bytes_moved(work: Work) -> Bytes:
    total = Bytes()
    for (buffer, written), traffic in work.traffic.items():
        far, cached = _beyond_l2(work, (buffer, written))
        if work.launch.operands[buffer].home is Home.PEER:
            total.bus += traffic.distinct
            continue
        total.written += far * written
        total.read += far * (not written)
        total.infinity_cache += cached
        total.l2 += traffic.requested
    return total


def time_launch(work: Work, rates: Rates) -> Timed:
    waves, moved, room = work.launch.threads // LANES, bytes_moved(work), resident_groups(work)
    mixed = min(moved.read, moved.written)
    memory = (moved.read - mixed) / rates.read + (moved.written + mixed) / rates.copy
    simd, matrix, lds, l0 = map(work.cycles, ("simd", "matrix", "lds", "l0"))
    clock, latencies = _clock(simd, matrix, memory, rates), _latencies(work, rates)

    most, alone, idle = max(group.cycles["simd"] for _, group in work.groups), list[tuple[float, _Wave]](), 0.0
    for count, group in work.groups:
        wave = _replay(work, group, latencies, rates, clock)
        if _IDLE_SHARE * most > group.cycles["simd"]:
            idle += count * wave.total / room
        else:
            alone.append((count, wave))
    count = sum(count for count, _ in alone)
    wave = _Wave(*(sum(n * getattr(own, name) for n, own in alone) / count for name in vars(_Wave())))

    # What one workgroup asks of its pair of compute units, and what all of them ask of the card.
    of_pair = {"issue": simd / PAIR_SIMDS, "LDS": lds / PAIR_UNITS, "L0": l0 / PAIR_UNITS}
    of_pair = {name: cycles / clock / count for name, cycles in of_pair.items()}
    of_card = {"memory": memory, "L2": moved.l2 / rates.l2_a_cycle / clock, "bus": moved.bus / rates.bus}
    of_card["Infinity Cache"] = (moved.infinity_cache + moved.read + moved.written) / rates.infinity_cache
    seconds, bounds = 0.0, dict.fromkeys((*of_pair, *of_card, "waits"), 0.0)
    full, rest = divmod(count, room)
    for times, groups in ((full, room), (rest > 0, rest)):
        if times:
            a_pair = math.ceil(groups / PAIRS)
            demands = {name: each * a_pair for name, each in of_pair.items()}
            demands |= {name: each * groups / count for name, each in of_card.items()}
            together = demands["issue"] / a_pair + wave.in_step
            by_wave = _shared(list(demands.values()), a_pair * waves / PAIR_SIMDS, wave.total, rates)
            seconds += times * max(by_wave, _shared([demands["issue"]], a_pair, together, rates))
            for name, each in (demands | {"waits": max(wave.total, together)}).items():
                bounds[name] += times * each
    seconds = max(seconds, memory + wave.unstreamed + min(memory, rates.ramp), *(own.total for _, own in alone))
    seconds += rates.launch + idle + rates.bus_wait * bool(moved.bus)
    exposed = max(own.exposed_waits for _, own in alone)
    return Timed(seconds, bounds | {"launch": rates.launch}, exposed, min(count, room) * waves / PAIRS / PAIR_SIMDS)


def _clock(simd: float, matrix: float, memory_seconds: float, rates: Rates) -> float:
    """It falls as WMMA takes more of the time."""
    simds = PAIRS * PAIR_SIMDS
    load = matrix / max(simd, memory_seconds * rates.light_clock * simds, 1)
    clock = rates.light_clock - (rates.light_clock - rates.matrix_clock) * min(1, load / _GEMM_LOAD)
    return min(clock, rates.most_matrix / (load * simds * _OPERATIONS_A_CYCLE)) if load else clock


def _shared(demands: Sequence[float], users: float, alone: float, rates: Rates) -> float:
    """The time for users that each take `alone` by themselves, and together ask that much of each resource.

    It lies between the largest of those and what mean value analysis gives for users that arrive at random.
    """
    count = max(1, round(users))
    queues, waiting = [0.0] * len(demands), [0.0]
    for present in range(1, count + 1):
        waiting = [demand / count * queue for demand, queue in zip(demands, queues, strict=True)]
        turn = max(alone, sum(demands) / count) + sum(waiting)
        queues = [present * (demand / count + wait) / turn for demand, wait in zip(demands, waiting, strict=True)]
    least = max(alone, *demands)
    return least + rates.queueing * max(0, turn - least)


def _beyond_l2(work: Work, use: Use) -> tuple[float, float]:
    """The bytes that go to or from the card's memory, and those that get no further than the Infinity Cache.

    Workgroups that are resident together share what they read through L2. Later ones find it there only if it fits.
    """
    traffic, home = work.traffic[use], work.launch.operands[use[0]].home
    footprint, room, again = traffic.footprint, resident_groups(work), 0.0
    if footprint > L2_BYTES:
        sharers = (
            traffic.distinct / footprint if traffic.shared_by_neighbours else sum(count for count, _ in work.groups)
        )
        again = min(traffic.distinct, footprint * max(1, sharers / room)) - footprint
    if home is Home.COLD:
        return (footprint + again, 0) if footprint > INFINITY_CACHE_BYTES else (footprint, again)
    # Scratch shares the Infinity Cache with whatever the launch that wrote it was reading.
    if footprint <= INFINITY_CACHE_BYTES / 2:
        return 0, footprint + again
    return (footprint + again, 0) if footprint > INFINITY_CACHE_BYTES else (footprint, again)


def _latencies(work: Work, rates: Rates) -> dict[Use, tuple[float, bool]]:
    """The mean for each use of a buffer, and whether most of it comes from the card's memory."""
    found = {}
    for use, traffic in work.traffic.items():
        far, cached = (each / traffic.distinct for each in _beyond_l2(work, use))
        mean = far * rates.memory_wait + cached * rates.infinity_cache_wait + (1 - far - cached) * rates.l2_wait
        found[use] = mean, far > 0.5
    return found


def _replay(
    work: Work, group: Workgroup, latencies: Mapping[Use, tuple[float, bool]], rates: Rates, clock: float
) -> _Wave:
    """Each wait lasts for what is left of its load's latency, after the work that was issued since."""
    wave, now, lines, streamed = _Wave(), 0.0, set[tuple[int, int]](), list[float]()
    pending: dict[str, deque[float]] = {counter: deque() for counter in ("load", "store", "km", "ds")}
    last_read: dict[tuple[int, int], int] = {}  # the address of each scalar load, by its node and its place there
    barred = flow_of(work.launch.kernel).loops_with_barriers
    for visit in group.longest:
        began, accesses, loops = now, iter(visit.accesses), visit.node.loops
        in_step = not loops or loops[-1] in barred
        for index, (cycles, kind, counter, number) in enumerate(visit.node.issue.events):
            now += cycles / clock
            queue, until = pending[counter], now
            if kind == "ask":
                latency = rates.near_wait
                if counter != "ds":
                    use, start, offsets, active, _ = next(accesses)
                    latency, far = latencies.get(use, (rates.l2_wait, False))
                    if counter == "km" and start is not None and isinstance(offsets, int):
                        address, load = start + offsets, (id(visit.node), index)
                        line = use[0], address // _SCALAR_LINE_BYTES
                        miss_rate: float = line not in lines
                        # One turn stands for many, so it must not matter whether that one starts a line.
                        if visit.times > 1 and load in last_read:
                            miss_rate = min(1, abs(address - last_read[load]) / _SCALAR_LINE_BYTES)
                        latency = rates.near_wait + miss_rate * (latency - rates.near_wait)
                        lines.add(line)
                        last_read[load] = address
                    elif far and active:
                        streamed.append(wave.total + visit.times * (now - began) + latency)
                    latency *= bool(active)
                queue.append(now + latency)
            elif kind == "barrier":
                until += rates.near_wait
            while kind == "wait" and len(queue) > number:
                until = max(until, queue.popleft())
            wave.in_step += visit.times * (until - now) * (kind == "barrier" or (in_step and counter != "ds"))
            wave.exposed_waits += visit.times * (counter != "ds" and until - now > rates.l2_wait / 2)
            now = until
        now += visit.node.issue.rest / clock
        wave.total += visit.times * (now - began)
    wave.unstreamed = streamed[0] + max(0, wave.total - streamed[-1]) if streamed else 0
    return wave
