"""The R9700's rates, at the favourable and the unfavourable end of what others have measured.

No rate was measured by this project, and none may be moved to meet a target. Those called assumed have no published
measurement on this card.
"""

from dataclasses import dataclass

PAIRS, PAIR_SIMDS, PAIR_UNITS = 32, 4, 2  # a workgroup lives on one pair of compute units
L2_BYTES, INFINITY_CACHE_BYTES = 8 << 20, 64 << 20


@dataclass(frozen=True)
class Rates:
    # Bytes a second
    read: float  # ninfer-amd-r9700's plain read, and the lowest of the published ones
    copy: float  # reads and writes together: ninfer-amd-r9700's copy
    infinity_cache: float  # assumed: AMD's figure for RDNA2's cache of the same width, and three quarters of it
    bus: float  # assumed: eight lanes of PCIe 5.0, and of PCIe 4.0, less their headers
    l2_a_cycle: float  # assumed, as the Infinity Cache's rate is
    # Cycles a second
    light_clock: float  # as reported in decoding, and AMD's boost clock
    matrix_clock: float  # as reported in GEMMs
    # Operations a second in 8-bit WMMA, or half as many in f16, at which the power limit is taken to lower the clock
    most_matrix: float  # saber-engine's best in prefill, and the best of the other engines
    # Seconds of latency
    memory_wait: float  # hipfire's pointer chase, which partly hits the cache, and its slowest card without a cache
    infinity_cache_wait: float  # the same chase on cards whose cache holds all or most of it
    l2_wait: float  # assumed, as are the next two
    near_wait: float  # LDS, the scalar cache, and a barrier
    bus_wait: float
    launch: float  # an empty launch in a graph, and r9700-stack's cost of a graph's node
    # What a launch that streams loses, beyond its start and its first and last waits. These give the 4.5 us that a
    # real kernel is reported to take beyond its bytes, and saber-engine's 493 GB/s on a cold matrix of 47 MB.
    ramp: float
    # Of a resource's users, the share that arrive at random and queue. The others fit into each other's gaps.
    queueing: float
    # Seconds on the host
    transfer: float  # a small copy, an event or the start of a graph: from a plain launch's cost to twice that
    wake: float  # from the card's last work to the host's next: a launch with a spinning wait; assumed for a sleep
    python: float  # measured, for one request: from a drafter's catching up hiding all of the policy, to none of it


FAVOURABLE = Rates(
    read=636e9,
    copy=549e9,
    infinity_cache=2e12,
    bus=28e9,
    l2_a_cycle=2048,
    light_clock=3e9,
    matrix_clock=2.3e9,
    most_matrix=237e12,
    memory_wait=206e-9,
    infinity_cache_wait=148e-9,
    l2_wait=75e-9,
    near_wait=15e-9,
    bus_wait=1e-6,
    launch=2.15e-6,
    ramp=1.1e-6,
    queueing=0,
    transfer=2.5e-6,
    wake=18.5e-6,
    python=0.17e-3,
)
UNFAVOURABLE = Rates(
    read=613e9,
    copy=549e9,
    infinity_cache=1.5e12,
    bus=14e9,
    l2_a_cycle=1536,
    light_clock=2.92e9,
    matrix_clock=2.1e9,
    most_matrix=215e12,
    memory_wait=276e-9,
    infinity_cache_wait=170e-9,
    l2_wait=100e-9,
    near_wait=25e-9,
    bus_wait=2e-6,
    launch=3e-6,
    ramp=14e-6,
    queueing=1,
    transfer=5e-6,
    wake=100e-6,
    python=0.86e-3,
)
