"""The sampler chain and both acceptance rules, written the plain way: whole rows, sorted, in double precision."""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.reference.frame import Frame
from localspec.program import ops
from localspec.program.operands import MAX_DRAFTS, Selector
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, LONGEST_MATCH, Fault, Sampler, dense_proposals

Row = NDArray[np.float64]


class Purpose(IntEnum):
    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


def uniform_noise(key: int, purpose: Purpose, counter: int, count: int) -> Row:
    """The numbers of kernels/noise.h, for the first `count` tokens."""

    def mix(bits: NDArray[Any]) -> NDArray[Any]:
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return np.asarray(bits ^ bits >> 31)

    golden = np.array([0x9E3779B97F4A7C15], np.uint64)
    stream = mix(mix(golden + np.uint64(key)) + golden * np.uint64(counter * 4 + purpose))
    bits = mix(stream + golden * np.arange(1, count + 1, dtype=np.uint64)) >> 12
    return np.asarray((bits.astype(np.float64) + 0.5) * 2.0**-52)


def trim(op: ops.Trim, frame: Frame) -> None:
    drafts, span = frame.buffers[op.control][0]["drafts"], frame.span
    if drafts["stopped"]:
        rows = 0 if op.drafting else min(span.rows, 1 + int(drafts["submitted"]))
        frame.span = replace(span, rows=rows, pending=max(0, span.pending - span.rows + rows))


def propose(op: ops.Propose, frame: Frame) -> None:
    control, tokens = frame.buffers[op.sampler.control][0], frame.buffers[op.sampler.tokens]
    for row in range(1, frame.span.rows) if op.block else (0,):
        position = frame.span.position + (row or frame.span.rows)
        logits = np.full(op.sampler.vocabulary, -np.inf)
        logits[: op.width] = frame.tensors[op.logits][row, : len(logits)].cpu().numpy()
        if op.selector:
            logits = _select(op.selector, row, tokens[position - 1 : position], logits, frame)
        index = position - control["anchor"] - 1
        if not _is_submitted(logits, index, control):
            break
        proposal = _run_chain(logits, position, op.sampler, frame)
        if not proposal.sum() > 0:  # a drafter with nothing to offer proposes token 0 with certainty
            proposal = np.eye(1, len(logits))[0]
        purpose = Purpose.TARGET if control["seeded"] else Purpose.DRAFT
        tokens[position] = _draw(proposal, control, purpose, position + frame.span.noise_offset)
        stored, support = frame.buffers[op.sampler.proposals][index], np.packbits(proposal > 0, bitorder="little")
        stored["support"].view(np.uint8)[: len(support)], stored["probabilities"] = support, proposal
        if control["drafts"]["stopped"]:
            break
    if control["drafts"]["stopped"] and control["match_probs"][-1] > 0:
        _extend(control, tokens)


def _extend(control: Any, tokens: NDArray[Any]) -> None:
    drafts = control["drafts"]
    sampled = int(drafts["submitted"])
    start = control["anchor"] + 1 + sampled
    ends, length = np.arange(1, start), 0  # of the matches of that length
    while length < LONGEST_MATCH:
        longer = ends[ends > length]
        if not len(longer := longer[tokens[longer - 1 - length] == tokens[start - 1 - length]]):
            break
        ends, length = longer, length + 1
    survival = control["accept_probs"][drafts["buckets"][:sampled]].prod()
    for count in range(MAX_DRAFTS - sampled) if length else ():
        survival *= control["match_probs"][min(length + count, LONGEST_MATCH) - 1]
        if not survival > control["submit_floors"][sampled + count]:
            break
        tokens[start + count] = tokens[ends[-1] + count]
        drafts["submitted"], drafts["extended"] = sampled + count + 1, count + 1


def _is_submitted(logits: Row, index: int, control: Any) -> bool:
    """Applies the StopRule, and notes what it finds."""
    with np.errstate(invalid="ignore"):
        confidence = np.nan_to_num(1 / np.exp(logits - logits.max()).sum())
    drafts, bucket = (
        control["drafts"],
        min(CONFIDENCE_BUCKETS - 1, int(CONFIDENCE_BUCKETS * (1 - np.sqrt(1 - confidence)))),
    )
    drafts["survival"] = (drafts["survival"] if index else 1) * control["accept_probs"][bucket]
    submitted = bool(drafts["survival"] >= control["submit_floors"][index])
    drafts["scored"], drafts["submitted"], drafts["buckets"][index] = index + 1, index + submitted, bucket
    drafts["stopped"] = not submitted or drafts["survival"] < control["go_on_floors"][index]
    return submitted


def _select(selector: Selector, row: int, previous: NDArray[Any], logits: Row, frame: Frame) -> Row:
    best = np.argsort(-logits, kind="stable")[: selector.candidates]
    context = frame.look_up(selector.predecessors, previous)[0] * frame.tensors[selector.hidden][row]
    scores = np.full_like(logits, -np.inf)
    scores[best] = logits[best] + (frame.look_up(selector.successors, best) @ context).cpu().numpy()
    return scores


def verify(op: ops.Verify, frame: Frame) -> None:
    """By block verification, which kernels/block_verification.h explains."""
    control, result = frame.buffers[op.sampler.control][0], frame.buffers[op.result][0]
    result["drafts"], weight, last = control["drafts"], 1.0, (-1, 0.0)
    for row, logits in enumerate(frame.tensors[op.logits][: frame.span.rows].cpu().double()):
        position, finite = frame.span.position + row + 1, bool(logits.logsumexp(0).isfinite())
        draft = int(frame.buffers[op.sampler.tokens][position]) if row + 1 < frame.span.rows else None
        counter, token, weighed = (
            position + frame.span.noise_offset,
            int(control["forced"][row]) if finite else -1,
            None,
        )
        if finite and token < 0:
            allowed = np.unpackbits(frame.buffers[op.masks][row].view(np.uint8), count=len(logits), bitorder="little")
            masked = np.where(allowed, logits.numpy(), -np.inf) if control["masked"] else logits.numpy()
            if (target := _run_chain(masked, position, op.sampler, frame)).any():
                if draft is not None and not control["seeded"] and control["temperature"] > 0:
                    proposal = _proposal_for(position, op.sampler, frame)
                    excesses = np.maximum(weight * target - proposal, 0)
                    weighed = target[draft] / max(proposal[draft], 1e-30), excesses.sum()
                    target = excesses if excesses.any() else target
                token = _draw(target, control, Purpose.TARGET, counter)
        ratio, excess = weighed or ((1, 0) if token == draft else (0, weight))
        logprobs = logits.log_softmax(0).numpy()
        if weight == 1 or uniform_noise(control["key"], Purpose.ACCEPT, counter, 1)[0] * (excess + 1 - weight) < excess:
            result["fault"] = Fault.NONE if token >= 0 else Fault.ALL_BANNED if finite else Fault.NOT_FINITE
            result["accepted"], last = row, (token, logprobs[token])
        best = np.argsort(-logprobs, kind="stable")[: control["top_logprobs"]]
        result["top_tokens"][row, : len(best)], result["top_logprobs"][row, : len(best)] = best, logprobs[best]
        if not (weight := min(1.0, weight * ratio)):
            break
        result["tokens"][row], result["logprobs"][row] = draft, logprobs[draft]
    result["tokens"][result["accepted"]], result["logprobs"][result["accepted"]] = last


def _proposal_for(position: int, sampler: Sampler, frame: Frame) -> Row:
    control = frame.buffers[sampler.control][0]
    index, drafts = position - control["anchor"] - 1, control["drafts"]
    if control["certain_drafts"] or 0 < drafts["submitted"] - index <= drafts["extended"]:
        return np.asarray(np.eye(1, sampler.vocabulary, frame.buffers[sampler.tokens][position])[0])
    return dense_proposals(frame.buffers[sampler.proposals][index])


def _draw(weights: Row, control: Any, purpose: Purpose, counter: int) -> int:
    gumbel = -np.log(-np.log(uniform_noise(control["key"], purpose, counter, len(weights))))
    with np.errstate(divide="ignore"):
        return int(np.argmax(np.log(weights) + gumbel))


def _run_chain(logits: Row, position: int, sampler: Sampler, frame: Frame) -> Row:
    """The probability of every token; all zero when every token is banned."""
    control = frame.buffers[sampler.control][0]
    if control["biased"]:
        logits = logits + frame.buffers[sampler.bias]
    history = frame.buffers[sampler.tokens][:position]
    recent = np.bincount(history[max(0, position - control["repeat_window"]) :], minlength=len(logits))
    scaled = np.where(logits > 0, logits / control["repeat_penalty"], logits * control["repeat_penalty"])
    logits = np.where(recent, scaled, logits)
    reply = history[max(control["reply_start"], position - control["reply_window"]) :]
    counts = np.bincount(reply, minlength=len(logits))
    logits = np.where(counts, logits - counts * control["frequency_penalty"] - control["presence_penalty"], logits)

    order = np.argsort(-logits, kind="stable")
    order = order[logits[order] > -np.inf][: 1 if control["temperature"] == 0 else control["top_k"] or None]
    probabilities = np.zeros_like(logits)
    if len(order) > 1:
        odds = np.exp(logits[order] - logits[order[0]])
        in_nucleus = (np.cumsum(odds) - odds < control["top_p"] * odds.sum()) | (control["top_p"] == 1)
        in_nucleus[0] = True
        order = order[in_nucleus & (odds >= control["min_p"])]
        weights = np.exp((logits[order] - logits[order[0]]) / control["temperature"])
        probabilities[order] = weights / weights.sum()
    else:
        probabilities[order] = 1
    return probabilities
