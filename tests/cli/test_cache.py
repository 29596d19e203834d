import json

from support.disk_cache import disk_usage, entries


def test_run_uses_the_disk_only_if_asked_and_cache_shows_and_clears_it(cli, hybrid, cache_folder):
    def cached(*options):
        out = cli("run", hybrid, "--raw", "--json", "-n", 2, "-t", 1, "-c", 2048, *options, "1 2 3 " * 100).out
        return json.loads(out)["timings"]["cache_n"]

    assert cached() == 0 and "holds nothing" in cli("cache").out and "is empty" in cli("cache", "clear").out
    assert not cache_folder.exists()
    assert cached("--cache-disk", 64) == 0 and cached("--cache-disk", -1) > 256 and cached() == 0

    shown = json.loads(cli("cache", "--json").out)
    assert {(part["model"], part["drafter"], part["cache"]) for part in shown["parts"]} == {
        (hybrid.stem, drafter, "f16/f16") for drafter in (None, "mtp")
    }
    assert sum(part["pages"] + part["checkpoints"] for part in shown["parts"]) == len(entries(cache_folder))
    assert 0.9 < disk_usage(cache_folder) / shown["size_bytes"] < 1.1
    assert hybrid.stem in cli("cache").out

    for label in cache_folder.glob("*/label.json"):
        label.write_text(json.dumps({"model": "a\nb", "cache": [1]}) if "mtp" in label.read_text() else "[")
    assert len(cli("cache").out.splitlines()) == 6

    assert json.loads(cli("cache", "clear", "--json").out)["deleted_bytes"] == shown["size_bytes"]
    assert [path.name for path in cache_folder.iterdir()] == ["CACHEDIR.TAG"] and cached("--cache-disk", 64) == 0


def test_fit_states_the_budget(cli, hybrid, cache_folder):
    assert json.loads(cli("fit", hybrid, "--json", "--cache-disk", 64).out)["cache_disk_bytes"] == 64 << 20
    assert "the disk keeps up to 0.00 GB" in cli("fit", hybrid, "--cache-disk", 0).out and not cache_folder.exists()


def test_refusals(cli, hybrid, cache_folder):
    assert "--cache-disk takes" in cli("run", hybrid, "--cache-disk", -2, "Hi").refusal()
    assert "clear" in cli("cache", "purge").refusal()
    cache_folder.parent.mkdir()
    cache_folder.touch()
    assert str(cache_folder) in cli("cache", "clear").refusal()
