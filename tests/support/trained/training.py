"""Trains the target, and then each drafter against the frozen target."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import task
from .dflash import BLOCK_SIZE, DFLASH1, DFLASH2, SELECTOR_TOP_K, DFlash, masked_blocks
from .hybrid import MtpHead, Target, one_row_later
from .layers import WIDTH

TARGET_STEPS = 400
MTP_STEPS = 400
DFLASH_STEPS = 900
LONGEST_TEXT = 256
MTP_CHAIN = 3


class Models(nn.Module):
    def __init__(self):
        super().__init__()
        self.target = Target()
        self.mtp = MtpHead()
        self.dflash1 = DFlash(DFLASH1)
        self.dflash2 = DFlash(DFLASH2)


class Texts(NamedTuple):
    """Each field is [texts, length], and holds the field of `task.Step` that has its name."""

    tokens: Tensor
    passages: Tensor
    draftable: Tensor


class Lessons(NamedTuple):
    """Texts with the target's states, computed once for all drafters."""

    tokens: Tensor
    draftable: Tensor
    hidden: Tensor
    layer_inputs: Tensor

    def batch(self, step: int) -> "Lessons":
        count, length = _batch_shape(step)
        chosen = torch.randint(len(self.tokens), (count,))
        return Lessons(*(field[chosen, :length] for field in self))


def train(seed: int = 0) -> Models:
    with _private_torch_state(seed):
        rng = random.Random(seed)
        models = Models()
        _train_target(models.target, rng)
        target = models.target.requires_grad_(False)
        lessons = _make_lessons(target, rng)
        _fit(models.mtp, MTP_STEPS, lambda step: _mtp_loss(models.mtp, target, lessons.batch(step)))
        _fit(models.dflash1, DFLASH_STEPS, lambda step: _dflash_loss(models.dflash1, target, lessons.batch(step)))
        _fit(models.dflash2, DFLASH_STEPS, lambda step: _dflash_loss(models.dflash2, target, lessons.batch(step)))
    return models


@contextmanager
def _private_torch_state(seed: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # matrices this small gain little from more, and the result would depend on the count
    torch.set_flush_denormal(True)  # long decays underflow, which is very slow on some processors
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _fit(module: nn.Module, steps: int, loss_at: Callable[[int], Tensor]) -> None:
    parameters = list(module.parameters())
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.98), fused=True)
    for step in range(steps):
        warm_up, cool_down = (step + 1) / 20, 2 * (1 - step / steps)
        optimizer.param_groups[0]["lr"] = 6e-3 * min(warm_up, 1, cool_down)
        optimizer.zero_grad()
        loss_at(step).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


def _batch_shape(step: int) -> tuple[int, int]:
    """Short texts are cheaper for each token; some long ones keep the models right at later positions."""
    return (2, LONGEST_TEXT) if step % 4 == 3 else (6, 96)


def _make_texts(rng: random.Random, count: int, length: int) -> Texts:
    return Texts(*torch.tensor([list(islice(task.recite(rng), length)) for _ in range(count)]).unbind(-1))


def _make_lessons(target: Target, rng: random.Random) -> Lessons:
    texts = _make_texts(rng, 192, LONGEST_TEXT)
    hidden, layer_inputs = zip(*map(target, texts.tokens.split(4)), strict=True)
    return Lessons(texts.tokens, texts.draftable.bool(), torch.cat(hidden), torch.cat(layer_inputs))


def _train_target(target: Target, rng: random.Random) -> None:
    # Probes that are thrown away afterwards. They make every state that a drafter reads name the current passage.
    probes = nn.ModuleList(nn.Linear(WIDTH, task.PASSAGE_COUNT) for _ in range(2))

    def loss_at(step: int) -> Tensor:
        texts = _make_texts(rng, *_batch_shape(step))
        hidden, layer_inputs = target(texts.tokens)
        loss = functional.cross_entropy(target.output(hidden[:, :-1]).flatten(0, 1), texts.tokens[:, 1:].flatten())
        for probe, state in zip(probes, (hidden, layer_inputs[:, :, 2]), strict=True):
            loss = loss + 0.3 * functional.cross_entropy(probe(state).flatten(0, 1), texts.passages.flatten())
        return loss

    _fit(nn.ModuleList([target, probes]), TARGET_STEPS, loss_at)


def _mtp_loss(head: MtpHead, target: Target, batch: Lessons) -> Tensor:
    embeddings = target.token_embd(batch.tokens[:, :-1])
    taught = batch.draftable[:, 1:]
    true_states = states = one_row_later(batch.hidden[:, :-2])
    loss = torch.zeros(())
    for _ in range(MTP_CHAIN):
        predicted = head(embeddings, states)
        loss = loss + functional.cross_entropy(target.output(predicted[taught]), batch.tokens[:, 1:][taught])
        # While drafting, the head attends to rows made from true states and to rows made from its own: mix them.
        chained = torch.rand(*taught.shape, 1) < 0.7
        states = torch.where(chained, one_row_later(predicted[:, :-1]), true_states)
    return loss


def _dflash_loss(drafter: DFlash, target: Target, batch: Lessons) -> Tensor:
    count, length = batch.tokens.shape
    drafts = min(BLOCK_SIZE - 1, int(torch.randint(1, 4 * BLOCK_SIZE, ())))  # one block in five is a shorter one
    anchor_positions = torch.randint(1, length - drafts, (count, 60 // count))
    slots = (torch.arange(count)[:, None, None], anchor_positions[..., None] + torch.arange(1 + drafts))
    tokens = batch.tokens[slots]  # [texts, blocks, 1 + drafts]
    taught = batch.draftable[slots][..., 1:].cummin(-1).values  # nothing after a digit or a slip can be foreseen
    embeddings = target.token_embd(masked_blocks(tokens[..., 0], drafts))
    hidden = drafter(embeddings, batch.layer_inputs, anchor_positions)[taught]
    logits, labels = target.output(hidden), tokens[..., 1:][taught]
    if drafter.selector is None:
        return functional.cross_entropy(logits, labels)
    # The logits need only put the label well inside the candidates. The choice among those is left to the selector,
    # so that drafting without it, or with a wrong walk, shows in the acceptance.
    cutoff = logits.topk(SELECTOR_TOP_K - 2).values[:, -1]
    shortfall = functional.relu(1 + cutoff - logits.gather(1, labels[:, None])[:, 0])
    scores = logits + drafter.selector(tokens[..., :-1][taught], hidden)
    return functional.cross_entropy(scores, labels) + shortfall.mean()
