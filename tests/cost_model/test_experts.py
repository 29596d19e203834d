"""The benchmark of the cache of experts. tests/backends/gpu/test_expert_cache.py holds its simulator to the kernels."""

import json

import numpy as np
import pytest
from support.replies import generate, open_engine
from support.tiny_models import make_gguf

from localspec.backends.placement import CARD_BYTES_A_SECOND
from localspec.cli.main import execute
from localspec.cost_model.expert_stalls import LayerBytes
from localspec.cost_model.offloaded import project_offloaded
from localspec.cost_model.routing import RoutingRecorder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_experts": 24, "moe_intermediate_size": 32}
    return make_gguf(tmp_path_factory.mktemp("experts"), "qwen3moe", **sizes)


def test_a_token_has_the_same_routing_whether_it_is_prefilled_or_decoded(model):
    with open_engine(model, on=(device := RoutingRecorder.for_instruction_set(None, 1))) as engine:
        ids = generate(engine, [5], max_tokens=12)[1].ids
        decoded, device.passes = device.passes, []
        generate(engine, [5, *ids], max_tokens=1, cache_prompt=False)
    prefilled, chosen = device.passes[0], np.concatenate([each.chosen for each in decoded], axis=1)
    assert prefilled.tokens.tolist() == [token for each in decoded for token in each.tokens] == [5, *ids[:-1]]
    assert chosen.shape == (3, 12, 3) and np.array_equal(prefilled.chosen, chosen[:2]) and len(np.unique(chosen)) > 9


def test_the_command_gives_hit_rates_that_grow_with_the_cache(model, capfd):
    assert execute(["bench", str(model), "--experts", "-p", "Hello", "-n", "40", "-t", "1", "--json"]) == 0
    plain, _, full = tables = json.loads(capfd.readouterr().out)["tables"]
    assert "of 1.0 rows, which need 3.0 experts" in plain["title"] and "all accepted" in full["title"]
    for rows in (table["rows"] for table in tables):
        assert [row["prefetch"] for row in rows] == ["no", "yes"] * 4 and rows[0]["cache"] == "3 of 24, 12.5%"
        rates = [row["hits %"] for row in rows[::2]]
        assert rates == sorted(rates) and rates[0] < rates[-1] < 100


@pytest.mark.parametrize(("flags", "cause"), [([], "is not one"), (["--device", "hip:0"], "runs on the CPU")])
def test_it_refuses_a_dense_model_and_options_that_it_would_ignore(tiny_llama, capfd, flags, cause):
    assert execute(["bench", str(tiny_llama), "--experts", *flags]) == 1
    assert cause in capfd.readouterr().err


def test_a_gemv_hides_only_as_much_of_a_fetch_as_it_lasts():
    sizes, bus = LayerBytes(gated=2, down=1, dense=10), CARD_BYTES_A_SECOND / 20

    def stall(*counts):
        return sizes.stall_seconds(bus, *counts) * bus

    assert [stall(100, 5), stall(10, 5)] == pytest.approx([10, 14])
    assert [stall(100, 0, 1), stall(10, 0, 1)] == pytest.approx([0, 2])


@pytest.mark.full
def test_a_faster_bus_shortens_a_round_of_flash_next_by_its_stall_alone(tmp_path):
    slow, fast = project_offloaded(tmp_path)
    assert 0.4 < fast.stall_seconds / slow.stall_seconds < 0.5 and 0.005 < slow.stall_seconds < 0.03
    assert (slow.round_seconds - fast.round_seconds).middle == pytest.approx(slow.stall_seconds - fast.stall_seconds)
