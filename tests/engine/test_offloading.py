"""Planning for a model whose experts do not fit on the cards, at Flash-Next's real sizes."""

from dataclasses import replace

import pytest
from support.replies import open_engine

from localspec.cli.main import execute
from localspec.engine.loading import memory, overview
from localspec.engine.loading.fitting import fit
from localspec.engine.loading.memory import RESERVED_BYTES
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.synthetic.writer import write_synthetic_model
from localspec.hub.inventory import list_models


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    write_synthetic_model(path := tmp_path_factory.mktemp("large") / "large.gguf", "Flash-Next")
    return EngineOptions(str(path), draft="none", context=32_768)


@pytest.fixture(autouse=True)
def free_ram(monkeypatch):
    def set_gigabytes(count):
        monkeypatch.setattr(memory, "available_memory", lambda: int(count * 1e9))

    set_gigabytes(90)
    return set_gigabytes


def fills_all_but_the_reserve(card):
    return 0 <= card.free_bytes - RESERVED_BYTES - card.total_bytes < card.offloaded_bytes / 512


def test_by_default_the_experts_get_what_a_modest_context_leaves(large):
    found = fit(replace(large, context=None, draft="mtp"), cards=1)
    card, host = found.places
    assert found.fits and not found.warnings and 0.28 < found.resident_experts < 0.36
    assert fills_all_but_the_reserve(card) and card.weight_bytes < 8e9 and card.scratch_bytes < 4e9
    assert card.cache_bytes == pytest.approx(card.expert_bytes / 7, rel=0.05) and found.context > 65_536
    assert host.name == "cpu" and 60e9 < host.expert_bytes == card.offloaded_bytes < 75e9
    assert found.cache_ram_bytes <= host.free_bytes - host.total_bytes


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_two_cards_share_one_copy_of_the_experts_and_each_fills_its_own_cache(large, split):
    *cards, host = (found := fit(replace(large, split=split), cards=2)).places
    assert found.fits and 0.7 < found.resident_experts < 0.9 and all(map(fills_all_but_the_reserve, cards))
    assert 60e9 < host.expert_bytes == sum(card.offloaded_bytes for card in cards) < 75e9


def test_a_budget_is_kept_to_and_one_that_is_too_large_is_refused_with_one_that_fits(large):
    [card, _] = fit(replace(large, expert_vram=8000), cards=1).places
    assert 0 <= (8000 << 20) - card.expert_bytes < card.offloaded_bytes / 512
    refused = fit(replace(large, expert_vram=40_000), cards=1)
    flag, mebibytes = refused.cures[0].split()
    assert not refused.fits and flag == "--expert-vram"
    assert fills_all_but_the_reserve(fit(replace(large, expert_vram=int(mebibytes)), cards=1).places[0])


def test_experts_leave_a_large_card_only_for_a_context_that_needs_their_room(large, free_ram, emulator):
    emulator.set_cards("gfx1201:75000")
    short, long = (replace(large, device="hip:0", context=each) for each in (4096, 262_144))
    assert fit(short).resident_experts is None and 0.8 < fit(long).resident_experts < 1
    free_ram(60)
    refused = fit(long)
    assert not refused.fits and refused.cures[0].startswith("-c ") and "could leave the card" in refused.warnings[0]


def test_list_counts_on_the_hosts_memory_too(large, emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    (tmp_path / "localspec").mkdir()
    (tmp_path / "localspec/models.toml").write_text(f'version = 1\n[models.large]\npath = "{large.model}"')
    listed = [each for each in list_models() if each.name == "large"]
    for gigabytes, fits in ((90, True), (60, False)):
        monkeypatch.setattr(overview, "available_memory", lambda free=gigabytes * 10**9: free)
        assert [each.fits for each in overview.overviews(listed, print)] == [fits]


def test_what_would_swap_is_refused_before_anything_is_pinned(large, free_ram, emulator, capsys):
    free_ram(60)
    assert execute(["fit", large.model, "--cards", "1", "-np", "1", "-c", "32768", "--draft", "none"]) == 1
    assert "and has 60.00 GB free" in (printed := capsys.readouterr().out) and "GB more free RAM" in printed
    with pytest.raises(LocalspecError, match=r"host, which would swap: .* 60.00 GB is free"):
        open_engine(large.model, device="hip:0", context=32_768)
    assert emulator.counters.allocations == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"expert_vram": -1}, "--expert-vram takes"), ({"n_cpu_moe": -2}, "--n-cpu-moe takes")],
)
def test_a_negative_budget_is_refused(tiny_llama, options, cause):
    with pytest.raises(LocalspecError, match=cause):
        fit(EngineOptions(str(tiny_llama), **options))


@pytest.mark.parametrize(("cards", "reason"), [(1, "has no experts"), (None, "no GPU is in use")])
def test_a_budget_that_cannot_apply_gets_a_warning(tiny_llama, cards, reason):
    found = fit(EngineOptions(str(tiny_llama), expert_vram=100), cards)
    assert found.fits and found.resident_experts is None and reason in found.warnings[0]
