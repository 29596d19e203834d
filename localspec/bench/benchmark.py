"""Runs `localspec bench`: start-up time, prefill and decode speed, and speculative replies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from localspec.bench import filler
from localspec.bench.entry import models_toml
from localspec.bench.figures import Row, fastest
from localspec.bench.footprint import peak_resident_bytes, seconds_to_first_token
from localspec.bench.own_runner import OwnRunner
from localspec.bench.peer_build import PeerBuild
from localspec.bench.peer_runner import PeerRunner, find_commands
from localspec.bench.plan import ALL_DRAFTERS, DECODE_TOKENS, DEEP_RUNS, PLAIN, TEMPERATURES, Plan
from localspec.bench.ranking import rank
from localspec.bench.results import Comparison, Memory, Ratios, Results, Speeds, Speedup
from localspec.bench.screening import SURVIVORS, Screening, screen
from localspec.bench.turns import Display, Entrant, PromptIds, rows_of, take_turns, time_speeds
from localspec.engine.engine import Engine
from localspec.engine.requests import Chat, Detokenize, EngineOptions
from localspec.engine.worker.client import EngineWorker
from localspec.errors import LocalspecError
from localspec.tui.wording import counted

_LLAMAFILE_CAVEAT = "this llama.cpp is built without llamafile's GEMM, which probably slows its Q8_0 prefill"


def run_benchmark(
    options: EngineOptions, engine_flags: Sequence[str], plan: Plan, against: Path | None, display: Display
) -> Results:
    """`engine_flags` are `options` as flags of `localspec run`."""
    commands = find_commands(against) if against else None
    # Another process downloads and converts, so that neither counts in the start-up time or in the peak memory.
    options, engine_flags = replace(options, cache_disk=0), [*engine_flags, "--cache-disk=0"]  # whatever its entry says
    EngineWorker(options, display).load_once()
    display.note("Time to the first token")
    first_token_seconds = seconds_to_first_token(options.model, engine_flags)

    with Engine(options, display) as engine:
        info = engine.info
        for warning in info.warnings:
            display.note(f"Warning: {warning}")
        own = OwnRunner(engine, plan.settings(info.drafters), display)
        prompts = ranked = _prompt_ids(plan, own.prompt_ids, info.context)
        if plan.depth:
            if (needed := plan.depth + plan.prefill_tokens + 2) > info.context:
                raise _no_room("--depth", needed, info.context, "it")
            earlier = engine.answer(Detokenize(filler.ids(engine, plan.depth))).text
            ranked = _prompt_ids(plan, lambda chat: own.prompt_ids(filler.after(earlier, chat)), info.context)
        plan = replace(plan, prefill_tokens=min(plan.prefill_tokens, info.context - 2))
        peer = PeerRunner(commands, info, options) if commands else None
        build = peer.build() if peer else None
        for warning in build.warnings if build else ():
            display.note(f"Warning: {warning}")

        speeds = time_speeds([own, peer] if peer else [own], plan, info.pass_bytes, display.note)
        engine.reset_cache()
        own.prefill(next(iter(prompts.values()))[0])
        # From here on the prefix cache fills up with replies, which says nothing of what localspec needs.
        memory = Memory(peak_resident_bytes(), info.file_bytes, own.longest_sequence * info.cache_bytes_per_token)

        activity = f"Ranking {counted(len(own.settings), 'setting')} on {counted(_count(plan), 'prompt')}"
        entrants: list[Entrant] = [(own, name) for name in own.settings]
        samplings, step = list(map(plan.sampling, TEMPERATURES)), partial(display.step, activity)
        turns = take_turns(entrants, ranked, samplings, plan.reply_tokens, step, plan.reply_repetitions)
        ranking = rank({own.settings[name]: replies for (_, name), replies in turns.items()})

        screening = screen(peer, prompts, plan, display) if peer else Screening()
        replies: list[Row] = []
        for temperature in TEMPERATURES:
            entrants = [(own, name) for name, each in own.settings.items() if not each.draft_len]
            entrants += [(peer, name) for name in (PLAIN, *screening.ranking(temperature)[:1]) if peer]
            if peer or plan.depth:  # else the ranking has timed these very replies
                step = partial(display.step, f"Replies at temperature {temperature:g}")
                turns = take_turns(entrants, prompts, [plan.sampling(temperature)], plan.reply_tokens, step)
            replies += rows_of({each: turns[each] for each in entrants}, temperature)

    return Results(
        model=info.name,
        device=info.device,
        threads=info.threads,
        drafters=info.drafters,
        method=_method(plan, compared=peer is not None),
        first_token_seconds=first_token_seconds,
        memory=memory,
        memory_gb_per_second=median(own.bandwidths) / 1e9 if own.bandwidths else None,
        speeds=speeds[own],
        replies=replies,
        over_plain=_over_plain(replies),
        against=_compare(peer, build, screening, speeds[own], speeds[peer], replies) if peer and build else None,
        depth=plan.depth,
        ranking=ranking,
        models_toml=models_toml(ranking.best, info, options) if info.drafters else None,
    )


def _prompt_ids(plan: Plan, render: Callable[[Chat], Sequence[int]], context: int) -> PromptIds:
    """A reply that the context cut short would be shorter on one side only."""
    prompts: dict[str, list[Sequence[int]]] = {}
    for category, group in plan.prompts.items():
        for number, prompt in enumerate(group, 1):
            name = f"Prompt {number} of {category!r}"
            try:
                prompts.setdefault(category, []).append(ids := render(prompt.chat))
            except LocalspecError as error:
                raise LocalspecError(f"{name}: {error}") from None
            if (needed := len(ids) + max(plan.reply_tokens, DECODE_TOKENS)) > context:
                raise _no_room(f"{name}, with its reply,", needed, context, "--depth" if plan.depth else "-n")
    return prompts


def _no_room(what: str, needed: int, context: int, to_lower: str) -> LocalspecError:
    return LocalspecError(
        f"{what} needs {needed:,} tokens, but the context holds {context:,}. Raise -c or lower {to_lower}."
    )


def _count(plan: Plan) -> int:
    return sum(map(len, plan.prompts.values()))


def _compare(
    peer: PeerRunner, build: PeerBuild, screening: Screening, ours: Speeds, theirs: Speeds, replies: list[Row]
) -> Comparison:
    lacks_llamafile = bool(build.features) and "LLAMAFILE" not in build.features
    own, rival = ours.deep, theirs.deep
    ratios = Ratios(
        prefill=ours.prefill_per_second / theirs.prefill_per_second,
        prefill_caveat=_LLAMAFILE_CAVEAT if lacks_llamafile and "Q8_0" in peer.model_type else None,
        decode=ours.decode_per_second / theirs.decode_per_second,
        passes={rows: theirs.pass_ms[rows] / ms for rows, ms in ours.pass_ms.items()},
        deep_prefill=own.prefill_per_second / rival.prefill_per_second if own and rival else None,
        deep_decode=own.decode_per_second / rival.decode_per_second if own and rival else None,
        speculative=[_over_peer([row for row in replies if row.temperature == value]) for value in TEMPERATURES],
    )
    tried = {row.setting: peer.settings[row.setting].arguments for row in screening.rows}
    return Comparison(build, theirs, tried, screening.skipped, screening.rows, ratios)


def _over_plain(replies: list[Row]) -> list[Speedup]:
    own = [row for row in replies if row.runner == OwnRunner.name]
    plain = {row.temperature: row for row in own if row.setting == PLAIN}
    return [_speedup(row, plain[row.temperature]) for row in own if row.setting != PLAIN]


def _over_peer(rows: list[Row]) -> Speedup:
    """Our side is what a user gets by default, and is not picked after the fact as the peer's is."""
    own = {row.setting: row for row in rows if row.runner == OwnRunner.name}
    return _speedup(own.get(ALL_DRAFTERS, own[PLAIN]), fastest(row for row in rows if row.runner == PeerRunner.name)[0])


def _speedup(ours: Row, theirs: Row) -> Speedup:
    categories = {
        category: figures.tokens_per_second / theirs.categories[category].tokens_per_second
        for category, figures in ours.categories.items()
    }
    mean = ours.mean.tokens_per_second / theirs.mean.tokens_per_second
    return Speedup(ours.temperature, ours.setting, theirs.setting, categories, mean)


def _method(plan: Plan, compared: bool) -> list[str]:
    sampling = plan.sampling(0)
    seed = "no seed" if plan.seed is None else f"seed {plan.seed}"
    runs = "one run" if plan.repetitions == 1 else f"the median of {plan.repetitions} runs"
    method = [
        f"Prefill of {plan.prefill_tokens} tokens, decode of {DECODE_TOKENS} and passes start from an empty cache; "
        f"each figure is {runs}.",
        f"Replies: {counted(_count(plan), 'prompt')} at two temperatures (T), up to {plan.reply_tokens} tokens, with "
        f"top-k {sampling.top_k}, top-p {sampling.top_p}, min-p off, no penalties and {seed}. Prefill is not counted, "
        "nor is a drafter's, and no reply can draw on an earlier one.",
        "A mean is geometric, over the categories, and in the ranking over the temperatures too. Acceptance is over "
        "all drafted tokens.",
        f"The ranked settings take turns in a shuffled order, {plan.reply_repetitions} times on each prompt. An "
        "interval comes from how those repetitions differ, so it holds for these prompts only. The default wins unless "
        "a setting beats it at 95%, after Bonferroni's correction.",
    ]
    if plan.depth:
        method.append(
            f"The ranking's prompts follow {plan.depth:,} tokens of Python source. The other replies have none before "
            "them, and are timed once."
        )
        method.append(
            f"At depth, each side reads {plan.depth:,} tokens once; a figure is the median of {DEEP_RUNS} runs."
            + " llama.cpp's is the better of its two, with flash attention and without." * compared
        )
    if compared:
        method += [
            "The two sides take turns, once on each prompt, on the same files, threads and prompt ids. llama.cpp "
            "gets a fresh process for each turn.",
            f"{'A few of ' if plan.quick else ''}llama.cpp's settings are screened on the first prompt of each "
            f"category, up to {plan.screening_tokens} tokens: each at temperature 0, then the best {SURVIVORS} and "
            f"probabilistic drafting at {TEMPERATURES[1]}. "
            "The winner and plain decoding are timed in full, and the faster is its best setting.",
            "llama-bench does not sample, and its passes give logits for the last row only; localspec's give them for "
            "every row.",
        ]
    return method
