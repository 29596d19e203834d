import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gguf_edit import edited
from support.replies import acceptance, open_engine, reply
from support.tiny_models import make_gguf

from localspec.cache.sequence import CachedSequence
from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.speculation.lookup import Lookup


class Recording:
    def write_tokens(self, sequence, tokens, position):
        assert position == len(sequence.tokens)
        self.drafts = tokens


def proposal(lookup, tokens, count):
    sequence, runner = CachedSequence(tokens), Recording()
    sequence.draft_cursors[lookup.name] = lookup.new_cursor(sequence, 0)
    lookup.propose(runner, [(sequence, len(lookup.new_estimator().offer(sequence, count).accept_probs))])
    return runner.drafts


@given(st.lists(st.sampled_from([0, 1, 0xD7FF, 248_319]), min_size=1, max_size=60))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens):
    def matched(end):
        return max(n for n in range(min(end, 16) + 1) if tokens[end - n : end] == tokens[len(tokens) - n :])

    length, end = max(((matched(end), end) for end in range(len(tokens))), default=(0, 0))
    assert proposal(Lookup(), tokens, 5) == ((tokens[end:] * 5)[:5] if length >= 2 else [])


def test_lookup_finds_an_earlier_reply_until_it_is_told_to_forget():
    lookup, earlier = Lookup(), CachedSequence([1, 2, 3])
    earlier.tokens += [10, 11, 12, 13]
    lookup.remember(earlier)
    assert proposal(lookup, [7, 10, 11], 8) == [12, 13]
    lookup.remember(None)
    assert proposal(lookup, [7, 10, 11], 8) == []


def test_a_draft_model_with_another_vocabulary_is_refused_with_the_first_difference(tiny_llama, tmp_path):
    tokens = list(open_gguf(tiny_llama).metadata.strings("tokenizer.ggml.tokens"))
    tokens[300], tokens[400] = "first-change", "second-change"
    with pytest.raises(LocalspecError, match=r"other\.gguf cannot draft.*300.*first-change"):
        open_engine(tiny_llama, edited(tiny_llama, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens}))


def test_a_damaged_draft_model_is_refused_at_start(tiny_llama, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(tiny_llama.read_bytes()[:-1000])
    with pytest.raises(LocalspecError, match=r"cut\.gguf"):
        open_engine(tiny_llama, cut)
    spoilt = edited(tiny_llama, tmp_path / "nan.gguf", tensors={"blk.1.ffn_up.weight": np.full((512, 256), np.nan)})
    with pytest.raises(LocalspecError, match="nan is damaged"):
        open_engine(tiny_llama, spoilt)


@pytest.mark.parametrize("seed", [None, 4])
def test_padding_alone_is_no_difference_in_either_direction(tiny_llama, tmp_path, seed):
    padded = make_gguf(tmp_path, "llama", "Q8_0", vocab_size=512)
    for target, draft in ((tiny_llama, padded), (padded, tiny_llama)):
        engine, sampling = open_engine(target, draft, draft_len=3), Sampling(temperature=2, top_k=0, seed=seed)
        drafted = reply(engine, [5, 6, 7], sampling, 200)
        assert acceptance(drafted) > 0
        assert (max(drafted.ids) >= 448) == (target == padded)
        assert seed is None or drafted.ids == reply(engine, [5, 6, 7], sampling, 200, drafters=[]).ids
