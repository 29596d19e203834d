import os
import re
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hub.mock_hub import REPO, MockHub, answer
from huggingface_hub import constants, scan_cache_dir, set_client_factory, try_to_load_from_cache
from huggingface_hub.utils._http import default_client_factory
from support.checkpoints import convert, edit_json, weight_bytes
from transformers import AutoModelForCausalLM

from localspec.errors import LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.hub import download, faults
from localspec.hub.cache import cache_folder
from localspec.hub.repo_files import gguf_parts
from localspec.hub.resolve import resolve_model
from localspec.hub.sources import HubGguf, Repo

MIB = 1 << 20
CONTENT = np.random.default_rng(0).bytes(3 * MIB)
FILE, MODEL = "m-Q8_0.gguf", f"{REPO}:Q8_0"
RESOLVE = """
import sys
from localspec.hub.resolve import resolve_model
stages = set()
print(resolve_model(sys.argv[1], lambda stage, *rest: stages.add(stage)).path)
print("convert" in stages, "huggingface_hub" in sys.modules, "numpy" in sys.modules)
"""


def point_at(url, monkeypatch):
    """The library derives both constants from HF_ENDPOINT when it is imported."""
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only hub that this process and its children know, with empty caches. Its `waits` are not slept."""
    look_up = socket.getaddrinfo

    def only_the_loopback(host, *rest, **named):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"a request was about to leave for {host}")
        return look_up("127.0.0.1", *rest, **named)

    with MockHub() as server:
        server.files = {FILE: CONTENT, "m-F16.gguf": b"larger", "README.md": b"hello"}
        server.waits = []
        point_at(server.url, monkeypatch)
        monkeypatch.setattr(socket, "getaddrinfo", only_the_loopback)
        monkeypatch.setattr(faults, "sleep", server.waits.append)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name in list(os.environ):
            if re.fullmatch(r"(?i:\w+_proxy)|SSL_CERT_\w+|HF_\w+|HUGGING_?FACE_\w+", name) and name != "HF_ENDPOINT":
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
        yield server
    set_client_factory(default_client_factory)


def serve_checkpoint(hub, folder):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {"onnx/model.onnx": b"unwanted", "consolidated.safetensors": b"unwanted"}


def interrupt(stage, name, done, total):
    if done >= MIB:
        raise KeyboardInterrupt


def start_resolving(name):
    return subprocess.Popen([sys.executable, "-c", RESOLVE, name], stdout=subprocess.PIPE, text=True)


NAMES = [
    "M-27B-Q4_K_M.gguf",
    "M-27B-UD-Q4_K_M.gguf",
    "M-27B-Q4_K.gguf",
    "M-27B-IQ4_XS.gguf",
    "m-27b.f16.gguf",
    "M-27B-iMatrix-NVFP4-MTP.gguf",
    "M-27B-Q8_0.gguf",
    "BF16/M-27B-00001-of-00002.gguf",
    "BF16/M-27B-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "M-27B.mmproj-Q8_0.gguf",
    "MTP/mtp-M-27B-Q8_0.gguf",
    "dflash-M-27B-Q4_0.gguf",
    "imatrix-Q8_0.gguf",
    "M-27B-Q8_0.gguf.md5",
]


@pytest.mark.parametrize(
    ("wanted", "indices"),
    [
        ("q4_k_m", [0]),
        ("UD-Q4_K_M", [1]),
        ("Q4_K", [2]),
        ("IQ4_XS", [3]),
        ("F16", [4]),
        ("NVFP4", [5]),
        ("Q8_0", [6]),
        ("BF16", [7, 8]),
        ("BF16/M-27B-00002-of-00002.gguf", [7, 8]),
        ("Q4_0", []),
        ("dflash-M-27B-Q4_0.gguf", [12]),
    ],
)
def test_the_main_file_of_a_weight_type_is_chosen(wanted, indices):
    assert gguf_parts(HubGguf(Repo(REPO), wanted), NAMES) == [NAMES[index] for index in indices]


def test_two_models_of_one_type_are_not_guessed_between():
    with pytest.raises(LocalspecError, match=r"a-Q8_0\.gguf, b-Q8_0\.gguf"):
        gguf_parts(HubGguf(Repo(REPO), "Q8_0"), ["a-Q8_0.gguf", "b-Q8_0.gguf"])


def test_one_file_goes_into_the_standard_cache_with_progress_and_no_output(hub, capfd):
    calls = []
    path = resolve_model(MODEL, lambda *call: calls.append(call)).path
    assert path.read_bytes() == CONTENT
    assert hub.transfers == [(FILE, 0)]
    assert len(calls) > 5
    assert calls == sorted(calls)
    assert calls[-1] == ("download", MODEL, len(CONTENT), len(CONTENT))
    assert capfd.readouterr() == ("", "")
    assert try_to_load_from_cache(REPO, FILE, cache_folder()) == str(path)
    assert scan_cache_dir(cache_folder()).warnings == []
    assert path.is_symlink() and not path.readlink().is_absolute()
    assert (cache_folder() / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")
    assert hub.requests == 4  # one for each step: no telemetry, and none once the file is whole


def test_a_cache_without_links_gets_a_copy(hub, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    path = resolve_model(MODEL).path
    assert not path.is_symlink() and path.read_bytes() == CONTENT


def test_a_cached_model_needs_neither_the_network_nor_slow_imports(hub):
    path = resolve_model(MODEL).path
    hub.commit = "b" * 40
    assert resolve_model(f"{REPO}:F16").path.parent != path.parent
    hub.requests = 0
    assert start_resolving(MODEL).communicate()[0].splitlines() == [str(path), "False False False"]
    assert hub.requests == 0


def test_every_part_of_a_split_model_is_fetched_even_after_an_interruption(hub):
    hub.files = {"Q8_0/m-00001-of-00002.gguf": b"first", "Q8_0/m-00002-of-00002.gguf": CONTENT}
    with pytest.raises(KeyboardInterrupt):
        resolve_model(MODEL, interrupt)
    path = resolve_model(MODEL).path
    assert (path.read_bytes(), path.with_name("m-00002-of-00002.gguf").read_bytes()) == (b"first", CONTENT)


@pytest.mark.parametrize(("honours_ranges", "resumed_at"), [(True, MIB), (False, 0)])
def test_an_interrupted_download_resumes_in_another_process(hub, honours_ranges, resumed_at):
    with pytest.raises(KeyboardInterrupt):
        resolve_model(MODEL, interrupt)
    hub.honours_ranges = honours_ranges
    start_resolving(MODEL).communicate()
    assert hub.transfers == [(FILE, 0), (FILE, resumed_at)]
    assert resolve_model(MODEL).path.read_bytes() == CONTENT
    assert len(hub.transfers) == 2


def test_dropped_connections_are_picked_up_while_they_make_progress(hub):
    hub.hang_up_after = MIB // 2
    assert resolve_model(MODEL).path.read_bytes() == CONTENT
    assert [first for _, first in hub.transfers] == list(range(0, len(CONTENT), MIB // 2))


def test_a_connection_that_never_delivers_is_given_up(hub):
    hub.hang_up_after = 0
    with pytest.raises(LocalspecError, match=r"the connection to 127.* failed"):
        resolve_model(MODEL)
    assert hub.waits == [1, 2, 4, 8, 8]


def test_damaged_content_never_enters_the_cache(hub):
    hub.corrupts = True
    with pytest.raises(LocalspecError, match="arrived damaged"):
        resolve_model(MODEL)
    hub.corrupts = False
    assert resolve_model(MODEL).path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("name", "refusal", "message"),
    [
        ("owner/absent:Q8_0", None, "owner/absent was not found"),
        (f"{REPO}:Q5_K_M", None, "has no Q5_K_M. Choose from F16, Q8_0"),
        (MODEL, (401, "GatedRepo"), "is gated.*hf auth login"),
        (MODEL, (503, "Busy"), "HTTP 503"),
    ],
)
def test_a_refusal_is_one_line(hub, name, refusal, message):
    hub.faults["head"] = [answer(refusal[0], {"X-Error-Code": refusal[1]})] * 6 if refusal else []
    with pytest.raises(LocalspecError, match=f"^.*{message}.*$"):
        resolve_model(name)


def test_offline_mode_and_a_dead_server(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LocalspecError, match="HF_HUB_OFFLINE is set"):
        resolve_model(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.shutdown()
    hub.server_close()
    with pytest.raises(LocalspecError, match=r"cannot reach 127.*Connection refused"):
        resolve_model(MODEL)
    assert hub.waits == [1, 2]  # a chat without a network soon starts without its drafter


def test_a_full_disk_is_noticed_before_the_transfer(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=MIB))
    with pytest.raises(LocalspecError, match="Not enough disk space"):
        resolve_model(MODEL)
    assert hub.transfers == []


def test_a_revision_is_honoured(hub, user_catalogue):
    entry = f"[models.pinned]\nrepo = '{REPO}'\nfile = '{FILE}'\nrevision = "
    resolve_model(MODEL)
    user_catalogue.write_text(entry + "'v2'")
    with pytest.raises(LocalspecError, match="has no revision v2"):
        resolve_model("pinned")
    user_catalogue.write_text(entry + "'v1'")
    hub.commit, hub.files[FILE] = "b" * 40, b"tagged"
    assert resolve_model("pinned").path.read_bytes() == b"tagged"
    hub.requests = 0
    assert resolve_model("pinned").path.read_bytes() == b"tagged"
    assert hub.requests == 0


@pytest.mark.parametrize(("known", "asked"), [("v1", ["v1"]), ("gone", ["gone", None])])
def test_a_known_revision_comes_first_and_may_have_gone(hub, user_catalogue, monkeypatch, known, asked):
    revisions, list_repo = [], download.list_repo
    monkeypatch.setattr(download, "list_repo", lambda repo, _: revisions.append(repo.revision) or list_repo(repo))
    user_catalogue.write_text(f"[models.a]\nrepo = '{REPO}'\nfile = '{FILE}'\nknown_revision = '{known}'")
    assert resolve_model("a").path.read_bytes() == CONTENT
    assert resolve_model("a").path == resolve_model(MODEL).path and revisions == asked


def test_a_known_revision_yields_to_a_copy_on_disk_to_a_named_revision_and_if_it_lacks_the_file(hub, user_catalogue):
    on_disk = resolve_model(MODEL).path
    hub.commit, hub.requests = "b" * 40, 0
    user_catalogue.write_text(f"[models.a]\nrepo = '{REPO}'\nfile = '{FILE}'\nknown_revision = 'v1'")
    assert (resolve_model("a").path, hub.requests) == (on_disk, 0)
    assert download.list_known_revision(HubGguf(Repo(REPO), FILE, "v1")).commit == hub.commit
    assert download.list_known_revision(HubGguf(Repo(REPO, "main"), FILE, "v1")) is None
    assert download.list_known_revision(HubGguf(Repo(REPO), "added-later.gguf", "v1")) is None


def test_a_sharded_checkpoint_is_fetched_and_converted_once(hub, checkpoint, user_catalogue, tmp_path):
    expected = weight_bytes(convert(checkpoint, "Q8_0"))
    AutoModelForCausalLM.from_pretrained(checkpoint).save_pretrained(checkpoint, max_shard_size="3MB")
    (checkpoint / "model.safetensors").unlink(missing_ok=True)
    serve_checkpoint(hub, checkpoint)
    user_catalogue.write_text(f"[models.tiny]\ncheckpoint = '{REPO}'")
    with pytest.raises(KeyboardInterrupt):
        resolve_model("tiny", interrupt)
    stages = []
    path = resolve_model("tiny", lambda stage, *rest: stages.append(stage)).path
    assert weight_bytes(open_gguf(path)) == expected
    assert path == tmp_path / "data/localspec/converted/v1/owner/repo-Q8_0.gguf"
    assert list(dict.fromkeys(stages)) == ["download", "convert"]
    assert {name for name, _ in hub.transfers} == {each.name for each in checkpoint.iterdir()}

    hub.requests = 0
    assert open_gguf(resolve_model("tiny:q4_0").path).tensors["blk.0.ffn_up.weight"].type.name == "Q4_0"
    shutil.rmtree(cache_folder())
    assert resolve_model(MODEL, lambda *call: pytest.fail("it did the work again")).path == path
    assert hub.requests == 0


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub, checkpoint):
    edit_json(checkpoint / "config.json", model_type="gemma3")
    serve_checkpoint(hub, checkpoint)
    with pytest.raises(LocalspecError, match="cannot be converted to 'Q4_K_M'"):
        resolve_model(f"{REPO}:Q4_K_M")
    with pytest.raises(LocalspecError, match="gemma3"):
        resolve_model(MODEL)
    assert hub.transfers == [("config.json", 0)]


def test_two_processes_share_one_download_and_one_conversion(hub, checkpoint):
    serve_checkpoint(hub, checkpoint)
    processes = [start_resolving(MODEL) for _ in range(2)]
    first, second = [process.communicate()[0].splitlines() for process in processes]
    assert first[0] == second[0] == str(resolve_model(MODEL).path)
    assert {first[1].split()[0], second[1].split()[0]} == {"True", "False"}
    assert len(hub.transfers) == len(set(hub.transfers))
    assert weight_bytes(open_gguf(resolve_model(MODEL).path)) == weight_bytes(convert(checkpoint, "Q8_0"))


@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"])
def test_the_cache_is_where_the_library_keeps_it(tmp_path, monkeypatch, variable):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    program = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE, end='')"
    assert str(cache_folder()) == subprocess.check_output([sys.executable, "-c", program], text=True)
