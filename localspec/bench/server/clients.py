"""Several clients at once: total speed, time to the first token, and whether company changes a reply."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from localspec.bench.peer_build import PeerBuild
from localspec.bench.prompts import Prompt, Prompts
from localspec.bench.server.contenders import Contenders, FlagsOf, Peer
from localspec.bench.server.long_prefill import LongPrefill, measure_long_prefill
from localspec.bench.server.streams import Timed, complete_together
from localspec.bench.tables import method_section, table
from localspec.bench.turns import Announce
from localspec.engine.events import Progress
from localspec.engine.requests import EngineOptions, Sampling
from localspec.engine.sampling import given_settings
from localspec.engine.worker.client import EngineWorker
from localspec.errors import LocalspecError

OWN, PLAIN, TURNS, PEER = "localspec", "localspec, no drafts", "localspec -np 1", "llama-server"
_SPARE_TOKENS = 512  # beside the long prompt: the rest of its last page, and a page for the short request's reply

Wave = Mapping[int, Timed]  # the replies to prompts that were sent together, by the number of the prompt


@dataclass(frozen=True)
class Workload:
    prompts: Prompts
    clients: Sequence[int]  # rising from 1
    reply_tokens: int
    repeats: int
    sampling: Sampling  # greedy or seeded
    prefill_tokens: int  # of the long prompt; 0 leaves it out


@dataclass(frozen=True)
class Throughput:
    server: str
    clients: int
    slots: int
    tokens_per_second: float  # all replies' tokens over the waves' wall time, prefill included
    each_repeat: list[float]
    first_token_seconds: float  # the median
    worst_first_token_seconds: float
    replies: int
    same_as_alone: int
    own_ratio: float  # localspec's tokens_per_second with as many clients, over this


@dataclass(frozen=True)
class Clients:
    model: str
    device: str
    drafters: tuple[str, ...]
    peer: PeerBuild | None
    rows: list[Throughput]
    long_prefill: LongPrefill | None
    method: list[str]

    @property
    def faults(self) -> int:
        """Only localspec promises the same reply in company."""
        return sum(row.replies - row.same_as_alone for row in self.rows if row.server != PEER)

    def describe(self) -> str:
        heading = [f"{self.model} on {self.device}; drafters: {', '.join(self.drafters) or 'none'}"]
        if self.peer:
            heading.append(f"Against llama.cpp {self.peer.build}: {' '.join(self.peer.features)}")
            heading += [f"Warning: {warning}" for warning in self.peer.warnings]
        titles = ["Server", "Clients", "Slots", "Total tok/s", "localspec over it", "First token, s", "Worst"]
        cells = [[*titles, "Same as alone"], *map(_cells, self.rows)]
        long_prefill = [[self.long_prefill.describe()]] if self.long_prefill else []
        return "\n\n".join(map("\n".join, [heading, table(cells), *long_prefill, method_section(self.method)]))


def _cells(row: Throughput) -> list[str]:
    spread = f" ({min(row.each_repeat):.1f} to {max(row.each_repeat):.1f})" * (len(row.each_repeat) > 1)
    return [
        *(row.server, str(row.clients), str(row.slots)),
        *(f"{row.tokens_per_second:.1f}{spread}", f"{row.own_ratio:.2f}x" * (row.server != OWN)),
        *(f"{row.first_token_seconds:.2f}", f"{row.worst_first_token_seconds:.2f}"),
        f"{row.same_as_alone} of {row.replies}",
    ]


def measure_clients(
    options: EngineOptions,
    flags_of: FlagsOf,
    workload: Workload,
    peer: Peer | None,
    progress: Callable[[Progress], None],
    announce: Announce,
) -> Clients:
    """A server has `options.parallel` slots, or one for each client if that is more."""
    texts = mixed(workload.prompts)
    if workload.clients[-1] > len(texts):
        raise LocalspecError(
            f"{workload.clients[-1]} clients each need a prompt of their own, and there are {len(texts)}. "
            "Give more with --prompts, or lower --clients."
        )
    most_slots = max(options.parallel, workload.clients[-1])
    info = EngineWorker(replace(options, parallel=most_slots, shrink_parallel=False), progress).load_once()
    for warning in info.warnings:
        announce(f"Warning: {warning}")
    with Contenders(info, options, flags_of, peer) as contenders:
        build = contenders.peer_build() if peer else None
        prompts = [contenders.own(options.parallel).prompt_ids(text.body) for text in texts]
        _check_room(prompts, workload, most_slots, info.context)
        servers = [OWN, *[PLAIN] * bool(info.drafters), TURNS, *[PEER] * bool(peer)]
        waves = _time_waves(contenders, servers, options.parallel, prompts, workload, announce)
        long_prefill = None
        if workload.prefill_tokens:
            announce(f"Short requests during a prefill of {workload.prefill_tokens:,} tokens")
            contenders.stop()
            server = contenders.own(options.parallel)
            long_prefill = measure_long_prefill(server, min(prompts, key=len), workload.prefill_tokens)
    rows = summarize(waves, options.parallel)
    return Clients(info.name, info.device, info.drafters, build, rows, long_prefill, _method(prompts, workload, peer))


def mixed(prompts: Prompts) -> list[Prompt]:
    """The categories in turn, so that neighbours differ in kind."""
    return [text for texts in itertools.zip_longest(*prompts.values()) for text in texts if text is not None]


def waves_of(prompts: int, clients: int) -> list[list[int]]:
    """Every prompt is sent. The last wave is filled from the first prompts."""
    return [[number % prompts for number in range(first, first + clients)] for first in range(0, prompts, clients)]


def _check_room(prompts: Sequence[Sequence[int]], workload: Workload, slots: int, context: int) -> None:
    """llama-server gives each slot an equal part of the context, and a reply cut short would be so on one side only."""
    needed = slots * (max(map(len, prompts)) + workload.reply_tokens)
    if needed > context:
        raise LocalspecError(f"{slots} slots need -c {needed} for the longest prompt and its reply. Or lower -n.")
    needed = workload.prefill_tokens + min(map(len, prompts)) + _SPARE_TOKENS
    if workload.prefill_tokens and needed > context:
        raise LocalspecError(f"The long prefill and a short request need -c {needed}. Or lower --prefill.")


def _time_waves(
    contenders: Contenders,
    servers: Sequence[str],
    least_slots: int,
    prompts: Sequence[list[int]],
    workload: Workload,
    announce: Announce,
) -> dict[tuple[int, str], list[list[Wave]]]:
    """For each number of clients and each server, the waves of each repeat.

    Every server gets a wave before any gets the next, in an order that reverses each time.
    """
    fields: dict[str, object] = given_settings(workload.sampling) | {
        "seed": workload.sampling.seed,
        "max_tokens": workload.reply_tokens,
    }
    # Taking turns is as fast with any number of clients, so it is timed with one, and with the most that -np serves.
    in_turns = {1, max(count for count in workload.clients if count <= least_slots)}
    timed: dict[tuple[int, str], list[list[Wave]]] = {}
    turns = itertools.count()
    for clients in workload.clients:
        if clients > least_slots:
            contenders.stop()
        slots = max(least_slots, clients)
        entrants = [server for server in servers if server != TURNS or clients in in_turns]
        timed |= {(clients, server): [[] for _ in range(workload.repeats)] for server in entrants}
        for repeat in range(workload.repeats):
            announce(f"{clients} client{'s' * (clients > 1)}: {repeat + 1} of {workload.repeats}")
            for numbers in waves_of(len(prompts), clients):
                for server in entrants[::-1] if next(turns) % 2 else entrants:
                    process = (contenders.peer if server == PEER else contenders.own)(1 if server == TURNS else slots)
                    body = fields | {"drafters": []} if server == PLAIN else fields
                    replies = complete_together(process.port, [body | {"prompt": prompts[each]} for each in numbers])
                    timed[clients, server][repeat].append(dict(zip(numbers, replies, strict=True)))
    return timed


def summarize(timed: Mapping[tuple[int, str], Sequence[Sequence[Wave]]], least_slots: int) -> list[Throughput]:
    """A reply is compared with the first that its prompt got alone: from llama-server, or else from localspec."""
    alone: dict[bool, dict[int, str]] = defaultdict(dict)
    for (clients, server), repeats in timed.items():
        if clients == 1 and server in (OWN, PEER):
            alone[server == PEER] = {number: reply.text for wave in repeats[0] for number, reply in wave.items()}
    rows = []
    for (clients, server), repeats in timed.items():
        replies = [pair for waves in repeats for wave in waves for pair in wave.items()]
        waits = [reply.first_token_seconds for _, reply in replies]
        rows.append(
            Throughput(
                server,
                clients,
                slots=1 if server == TURNS else max(least_slots, clients),
                tokens_per_second=_speed(*repeats),
                each_repeat=[_speed(waves) for waves in repeats],
                first_token_seconds=median(waits),
                worst_first_token_seconds=max(waits),
                replies=len(replies),
                same_as_alone=sum(reply.text == alone[server == PEER][number] for number, reply in replies),
                own_ratio=_speed(*timed[clients, OWN]) / _speed(*repeats),
            )
        )
    return rows


def _speed(*repeats: Sequence[Wave]) -> float:
    """A wave lasts from its first request to the end of its last reply."""
    waves = [wave.values() for waves in repeats for wave in waves]
    seconds = sum(max(each.ended for each in wave) - min(each.sent for each in wave) for wave in waves)
    return sum(each.tokens for wave in waves for each in wave) / seconds


def _method(prompts: Sequence[Sequence[int]], workload: Workload, peer: Peer | None) -> list[str]:
    sampling, lengths = workload.sampling, [len(prompt) for prompt in prompts]
    sampler = f", top-k {sampling.top_k}, top-p {sampling.top_p} and seed {sampling.seed}" * bool(sampling.temperature)
    method = [
        f"{len(prompts)} prompts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all, are sent in waves, "
        f"a different one for each client, {'once' if workload.repeats == 1 else f'{workload.repeats} times'}. "
        f"Replies have up to {workload.reply_tokens} tokens, at temperature {sampling.temperature:g}{sampler}.",
        "Total tok/s is the replies' tokens over the waves' wall time, prefill included. The servers take turns, wave "
        "by wave. No request takes anything from the prefix cache or from an earlier reply.",
        "The time to the first token is the median over the replies. Alone means the first reply with one client.",
    ]
    if peer:
        own = f" It also gets {' '.join(peer.arguments)}." if peer.arguments else " It does not speculate."
        method.append(f"llama-server gets the same file, threads, context, slots, prompt ids and sampler.{own}")
    return method
