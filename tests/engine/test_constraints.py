"""Closing the thinking and obeying a grammar cut rounds short. A hybrid model must roll back as exactly as ever."""

import gc
import json
import math
import weakref

import pytest
from server.synthetic import TEMPLATE
from support.gguf_edit import edited
from support.replies import acceptance, open_engine, reply
from support.tiny_models import make_gguf

from localspec.engine.requests import Chat, Sampling

END = 2
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    made = make_gguf(folder, "qwen35", "Q8_0", mtp=True)
    path = edited(made, folder / "thinker.gguf", {"tokenizer.chat_template": TEMPLATE})
    with open_engine(path, f"mtp,{path}", draft_len=5, threads=1) as engine:
        yield engine


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize(("budget", "end_bias"), [(9, -50.0), (None, 6.0)])
def test_a_constrained_reply_is_the_same_whatever_the_drafter(engine, schema, budget, end_bias):
    chat = Chat([{"role": "user", "content": "Hello"}], effort="medium", thinking_budget=budget)
    sampling = Sampling(temperature=1, top_k=0, seed=1, logit_bias={END: end_bias})
    plain, by_mtp, by_itself = (
        reply(engine, chat, sampling, 90, ignore_eos=False, schema=schema, drafters=names, cache_prompt=False)
        for names in ([], ["mtp"], ["thinker"])
    )
    for drafted in (by_mtp, by_itself):
        assert (drafted.ids, repr(drafted.logprobs)) == (plain.ids, repr(plain.logprobs))
    assert acceptance(by_itself) > 0
    assert [part.kind for part in plain.parts][:1] == ["thinking"] and "\n</think>\n\n" in plain.text
    assert sum(map(math.isnan, plain.logprobs)) == (budget is None)
    if schema:
        assert {type(value) for value in json.loads(plain.parts[-1].text)} == {bool}


def test_an_engine_that_has_used_a_grammar_is_freed(tiny_llama):
    with open_engine(tiny_llama) as engine:
        reply(engine, [5, 6], max_tokens=4, ignore_eos=False, schema=SCHEMA)
    held = weakref.ref(engine)
    del engine
    gc.collect()
    assert held() is None
