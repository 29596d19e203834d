"""The logits of Flash-Next's MTP head and of Gemma 4's assistant, against transformers' own modules."""

import numpy as np
import pytest
import torch
from support.passes import load, relative_error, ring, shuffled, write_ngrams
from support.tiny_models import VOCABULARY_SIZE, flash_next_mtp_layer, load_checkpoint, make_assistant, make_gguf
from transformers.masking_utils import create_compression_mask

from localspec.gguf.reader import open_gguf
from localspec.models.decoder import Tap
from localspec.models.families import read_assistant, read_model, read_mtp
from localspec.program.batch import Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.recorder import record
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.assistant import draft_span

ANCHOR, STEPS = 61, 3  # past the window, and the indexer's budget
TOKENS = np.random.default_rng(2).integers(3, VOCABULARY_SIZE, ANCHOR + STEPS)


def draft_logits(device, path, read_drafter, span_of):
    """The target takes the tokens before the anchor. The later ones stand for drafts."""
    layout, state = CacheLayout(len(TOKENS), "f32", "f32"), StepBuffers(VOCABULARY_SIZE, len(TOKENS))
    target = read_model(open_gguf(path), layout)
    drafter = read_drafter(target, layout)
    states, logits = ring(len(TOKENS), drafter.tapped_width), ring(len(TOKENS), VOCABULARY_SIZE)

    def prefill(p):
        target.hidden(p, drafter.taps(states) if hasattr(drafter, "taps") else [Tap(states)])
        if hasattr(drafter, "read"):
            drafter.read(p, states)

    programs = [
        record(state, ANCHOR, prefill),
        record(state, 1, lambda p: p.save_hidden(drafter.draft_logits(p, states), logits)),
    ]
    device = load(device, programs)
    device.write(state.tokens, TOKENS)
    write_ngrams(device, target, TOKENS, Span(0, ANCHOR))
    device.run(programs[0], shuffled(Span(0, ANCHOR), layout))
    for step in range(STEPS):
        device.run(programs[1], shuffled(span_of(step), layout))
    return device.read(logits.buffer, ANCHOR)


@pytest.mark.parametrize("device", ["torch", "cpu"])
@torch.no_grad()
def test_flash_nexts_mtp_head_matches_transformers(tmp_path, device):
    path, model, ids = make_gguf(tmp_path, "qwen4exp", mtp=True), load_checkpoint(tmp_path), torch.tensor(TOKENS[None])
    head, streams = flash_next_mtp_layer(model.config), []
    for mixer in (model.model.hyper_connection_mixer, head.hyper_connection_mixer):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    model(ids[:, :ANCHOR])
    states, expected = torch.cat([torch.zeros_like(streams[0][:, :1]), streams[0]], dim=1), []
    for end in range(ANCHOR + 1, len(TOKENS) + 1):
        embeddings, positions = model.model.embed_tokens(ids[:, :end]), torch.arange(end).expand(3, 1, -1)
        mask = create_compression_mask(config=model.config, inputs_embeds=embeddings, attention_mask=None, cache=None)
        mixed = head(embeddings, states, model.model.rotary_emb(embeddings, positions), mask, None, None)
        expected.append(model.lm_head(mixed)[0, -1].numpy())
        states = torch.cat([states, streams[-1][:, -1:]], dim=1)
    ours = draft_logits(device, path, lambda *own: read_mtp(open_gguf(path), *own), lambda step: Span(ANCHOR + step, 1))
    assert relative_error(ours, np.array(expected)) < 1e-4


@pytest.mark.parametrize("device", ["torch", "cpu"])
@torch.no_grad()
def test_gemmas_assistant_matches_transformers(tmp_path, device):
    path, model, ids = make_gguf(tmp_path, "gemma4"), load_checkpoint(tmp_path), torch.tensor(TOKENS[None])
    assistant, file = make_assistant(path)
    found = model.model(ids[:, :ANCHOR], return_shared_kv_states=True)
    # As in llama.cpp, the window is that of a query at the anchor.
    caches, kept = dict(found.shared_kv_states), model.config.sliding_window - 1
    caches["sliding_attention"] = tuple(each[:, :, -kept:] for each in caches["sliding_attention"])
    state, expected = found.last_hidden_state[:, -1:], []
    for token in ids[0, ANCHOR:]:
        inputs = torch.cat([model.model.embed_tokens(token[None, None]), state], dim=-1)
        step = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[ANCHOR]]), shared_kv_states=caches)
        state = step.last_hidden_state
        expected.append(step.logits[0, 0].numpy())
    ours = draft_logits(
        device, path, lambda target, _: read_assistant(open_gguf(file), target), lambda step: draft_span(ANCHOR, step)
    )
    assert relative_error(ours, np.array(expected)) < 1e-4
