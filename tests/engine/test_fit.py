"""The memory planner: against what is really allocated, and on the synthetic 27Bs."""

import json
from dataclasses import replace

import pytest
from support.drafts import options_for
from support.replies import open_engine, reply

from localspec.backends.gpu.parallel import link_test
from localspec.backends.gpu.runtime.driver import ALIGNMENT
from localspec.cli.main import execute
from localspec.engine.loading.fitting import fit
from localspec.engine.loading.memory import RESERVED_BYTES
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.synthetic.writer import write_synthetic_model


@pytest.fixture(scope="module")
def headline(tmp_path_factory):
    """The options for UD-Q4_K_XL with DFlash2."""
    folder = tmp_path_factory.mktemp("27b")
    for kind in ("UD-Q4_K_XL", "DFlash2"):
        write_synthetic_model(folder / f"{kind}.gguf", kind)
    return EngineOptions(str(folder / "UD-Q4_K_XL.gguf"), draft=f"{folder / 'DFlash2.gguf'},mtp,lookup")


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(link_test, "_WIDTH", 200)


@pytest.mark.parametrize(
    "devices", [{"device": "hip:0"}, {"device": "hip:0,1"}, {"device": "hip:0,1", "tensor_split": "1,3"}]
)
def test_the_plan_equals_the_bytes_really_allocated(emulator, trained, devices):
    emulator.set_cards("gfx1201:1000", "gfx1201:1000")
    options = options_for(trained, "dflash2") | devices | {"context": 4096}
    planned = fit(EngineOptions(**options | {"model": str(options["model"]), "draft": str(options["draft"])}))
    assert emulator.counters.allocations == 0
    with open_engine(**options) as engine:
        free = {each.memory: each.free_bytes for each in engine.device.capacities().ranks}
        assert {place.name: place.free_bytes - place.total_bytes for place in planned.places}.items() <= free.items()
        assert engine.info.memory_bytes == planned.total_bytes == emulator.counters.device_bytes


def test_the_headline_model_fits_its_whole_context_on_two_cards(headline):
    found = fit(headline, cards=2)
    assert (found.fits, found.context, found.estimated) == (True, 262_144, False) and "tensor split" in found.device
    assert all(place.total_bytes + RESERVED_BYTES < place.free_bytes for place in found.places)
    assert found.checkpoint_bytes == pytest.approx(195 << 20, rel=0.02)


@pytest.mark.parametrize("cards", [3, 4])
def test_the_headline_model_splits_by_tensors_on_three_cards_and_four(headline, cards):
    found = fit(headline, cards=cards)
    assert found.fits and found.device.endswith("R9700s, tensor split") and len(found.places) == cards


def test_q6_with_mtp_fits_200000_tokens_on_one_card(tmp_path):
    write_synthetic_model(tmp_path / "q6.gguf", "UD-Q6_K_XL")
    options = EngineOptions(str(tmp_path / "q6.gguf"), draft="mtp", cache_type_k="q8_0", cache_type_v="q5_1")
    found = fit(replace(options, context=200_000), cards=1)
    assert found.fits and found.places[0].drafter_bytes > 2e8
    assert next(each.tokens for each in found.longest_contexts if each.cache_type_v == "q5_1") >= 200_000


def test_the_default_context_is_the_longest_that_leaves_the_reserve(headline):
    found = fit(headline, cards=1)
    assert 131_072 < found.context == found.longest_contexts[0].tokens < 262_144
    [place], [longer] = found.places, fit(replace(headline, context=found.context + 2048), cards=1).places
    assert place.total_bytes + RESERVED_BYTES <= place.free_bytes < longer.total_bytes + RESERVED_BYTES


def test_the_longer_passes_of_int8_prefill_are_planned_for_and_cost_little_context(headline, monkeypatch):
    in_f16 = fit(headline, cards=1)
    monkeypatch.setenv("LOCALSPEC_PREFILL", "int8")
    assert 0.95 * in_f16.context < fit(headline, cards=1).context < in_f16.context - 2048


def test_a_model_that_does_not_fit_is_refused_before_loading_with_cures_that_work(emulator, headline):
    options = replace(headline, context=262_144, device="hip:0")
    with pytest.raises(LocalspecError, match=r"(?s)Not enough memory on hip:0.*-c \d+, -ctk q8_0 -ctv q8_0.*two cards"):
        open_engine(**vars(options))
    assert emulator.counters.device_bytes == 0 and emulator.counters.uploaded < 1e8  # at most the self-test's
    assert fit(replace(options, cache_type_k="q8_0", cache_type_v="q8_0")).fits


def test_auto_takes_two_cards_when_they_are_faster_or_needed(emulator, headline, trained):
    emulator.set_cards("gfx1036:512:integrated", "gfx1201:32624", "gfx1201:32624")
    assert fit(replace(headline, context=4096)).device.endswith("tensor split, fast exchange")
    with open_engine(trained.target) as engine:
        assert " and " not in engine.info.device and reply(engine, [50], max_tokens=2).ids
    emulator.set_cards("gfx1201:32624", "gfx1201:16000")
    assert fit(replace(headline, context=4096)).where == "hip:0"
    unequal = fit(replace(headline, context=262_144))
    assert unequal.fits and "layer split" in unequal.device
    assert unequal.places[0].total_bytes / unequal.total_bytes == pytest.approx(2 / 3, abs=0.03)


def test_an_entry_that_is_not_downloaded_is_a_labelled_estimate_close_to_the_plan(headline, capsys):
    assert execute(["fit", "qwen3.8-27b", "--cards", "1", "-c", "100000", "--no-mmproj", "--json"]) == 0
    estimate = json.loads(capsys.readouterr().out)
    assert estimate["estimated"] and estimate["download_bytes"] == 17_659_407_264 + 1_143_006_816
    assert estimate["total_bytes"] == pytest.approx(fit(replace(headline, context=100_000), 1).total_bytes, rel=0.02)
    assert execute(["fit", "qwen3.8-27b-q6", "--cards", "1", "-c", "262144"]) == 1
    assert "This is an estimate" in capsys.readouterr().out
    with pytest.raises(LocalspecError, match="size is not known"):
        fit(EngineOptions("qwen3.8-27b:Q8_0"), 1)


@pytest.mark.parametrize(("name", "gigabytes"), [("smollm2-1.7b", 3.4), ("qwen3.8-27b-paro", 19)])
def test_a_checkpoints_download_is_larger_than_its_gguf_unless_it_is_quantized(name, gigabytes, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert fit(EngineOptions(name, draft="none"), 1).download_bytes == pytest.approx(gigabytes * 1e9, rel=0.06)


def test_the_command_also_says_what_a_server_would_take(capsys):
    def printed(*arguments):
        assert execute(["fit", "qwen3.8-27b", "--cards", "1", *arguments]) == 0
        return capsys.readouterr().out

    default, four = json.loads(printed("--json")), json.loads(printed("-np", "4", "--json"))
    assert default["serve"] == four["serve"] == {field: four[field] for field in default["serve"]}
    assert (default["parallel"], four["parallel"]) == (1, 4) and four["context"] < default["context"]
    assert f"serve takes 4 slots and a context of {four['context']:,}" in printed()
    assert "serve takes" not in printed("-np", "1")


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_four_slots_shorten_the_context_by_no_more_than_their_states_need(headline, cache_type):
    options = replace(headline, cache_type_k=cache_type, cache_type_v=cache_type, context=100_000)
    [one], [four] = (fit(replace(options, parallel=each), cards=1).places for each in (1, 4))
    assert (four.state_bytes, four.cache_bytes) == (4 * one.state_bytes, one.cache_bytes)
    # A slot's sampler holds q for 15 drafts, its bias and masks, and its tokens; its DFlash ring has 65 rows.
    own = 4 * (248_320 * (15 + 1 + 0.5) + options.context + 65 * 5 * 5120)
    # Scratch includes what the two other allocations are rounded up by.
    assert -2 * ALIGNMENT < four.scratch_bytes - one.scratch_bytes - 3 * own < 4 << 20


def test_slots_that_were_not_asked_for_give_way_to_a_context_that_fitted_with_one(headline):
    [place], longest = (found := fit(headline, cards=1)).places, found.context
    tokens_in_reserve = RESERVED_BYTES * longest // place.cache_bytes
    options = replace(headline, context=longest + tokens_in_reserve * 2 // 3, parallel=4)
    refused, shrunk = fit(options, cards=1), fit(replace(options, shrink_parallel=True), cards=1)
    assert not refused.fits and "-np 1" in refused.cures
    assert (shrunk.fits, shrunk.parallel, shrunk.context) == (True, 2, options.context)
    assert "2 requests at a time, not 4" in shrunk.warnings[0]
    assert fit(replace(headline, parallel=4, shrink_parallel=True), cards=1).parallel == 4
