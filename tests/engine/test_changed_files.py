"""Whatever becomes of a model's files, a reply is the old model's, the new one's, or a clear error."""

import os
import shutil
import time
from types import SimpleNamespace

import gguf
import pytest
from support.replies import GREEDY, open_engine, reply
from support.tiny_models import make_gguf

from localspec.engine.engine import Engine
from localspec.engine.events import Round
from localspec.engine.requests import EngineOptions, Request
from localspec.errors import LocalspecError
from localspec.gguf.reader import open_gguf

PROMPT = list(range(3, 43))
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}


def copy_keeping_times(new, served):
    """As `cp -p` does, where both files have the same mtime."""
    before = served.stat()
    while served.stat().st_ctime_ns == before.st_ctime_ns:  # which has the grain of the kernel's tick
        time.sleep(0.001)
        shutil.copyfile(new, served)
        os.utime(served, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_in_place(new, served):
    with served.open("r+b") as file:
        file.write(new.read_bytes())


OVERWRITES = {
    "cp": shutil.copyfile,
    "cp -p": copy_keeping_times,
    "dd conv=notrunc": write_in_place,
    "a shorter file": lambda new, served: served.write_bytes(new.read_bytes()[:20_000]),
    "cp just begun": lambda _, served: served.write_bytes(b""),
}
MOVES = {
    "mv onto it": lambda new, served: shutil.copyfile(new, served.with_suffix(".new")).replace(served),
    "mv away": lambda _, served: served.rename(served.with_suffix(".old")),
    "rm": lambda _, served: served.unlink(),
}
CHANGES = OVERWRITES | MOVES


def split(source, folder):
    """Into parts of a few tensors each."""
    folder.mkdir()
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=8)
    for field in reader.fields.values():
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            writer.add_key_value(field.name, field.contents(), *field.types[:2])
    for tensor in open_gguf(source).tensors.values():
        writer.add_tensor(tensor.name, tensor.data.reshape(*tensor.shape[:-1], -1), raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models of one size, each as a file and then as parts."""
    folders = [tmp_path_factory.mktemp("version") for _ in range(2)]
    whole = [make_gguf(folder, "llama", "Q8_0", seed=seed, **SMALL) for seed, folder in enumerate(folders)]
    old, new = ([path, *split(path, path.parent / "parts")] for path in whole)
    assert [path.stat().st_size for path in old] == [path.stat().st_size for path in new] and len(old) > 2
    return old, new


@pytest.fixture
def files(versions, tmp_path):
    """A split model, and the same model as its drafter."""
    old, new = versions
    served = [shutil.copy2(path, tmp_path / path.name) for path in old]  # with their old mtime
    return SimpleNamespace(drafter=served[0], model=served[1], pairs=list(zip(new, served, strict=True)))


@pytest.fixture(params=["cpu", "gpu", pytest.param("torch", marks=pytest.mark.full)])
def device(request):
    """Makes the arguments that choose it."""
    if request.param == "gpu":
        new_gpu = request.getfixturevalue("new_gpu")
        return lambda: {"on": new_gpu()}
    return lambda: {"device": request.param}


def answer(engine, prompt=PROMPT, **fields):
    finished = reply(engine, prompt, max_tokens=12, **fields)
    return finished.ids, finished.timings.draft_n_accepted


@pytest.mark.parametrize("change", CHANGES)
def test_a_loaded_model_goes_on_whatever_becomes_of_its_files(files, device, change):
    expected = answer(open_engine(files.model, files.drafter, draft_len=3, **device()))
    engine = open_engine(files.model, files.drafter, draft_len=3, **device())
    events = engine.generate(Request(PROMPT, GREEDY, 12, ignore_eos=True))
    next(event for event in events if isinstance(event, Round))
    for pair in files.pairs:
        CHANGES[change](*pair)
    *_, finished = events
    assert (finished.ids, finished.timings.draft_n_accepted) == expected and expected[1] > 0
    assert answer(engine) == expected  # from the cache
    engine.reset_cache()
    assert answer(engine) == expected


@pytest.mark.parametrize("devices", [{"device": "cpu"}, {"device": "hip:0", "device_draft": "cpu"}])
def test_no_kind_of_drafter_reads_its_file_later(emulator, trained, tmp_path, devices):
    sources = (trained.target, trained.mtp_side, trained.dflash2, trained.target_with_mtp)
    model, *drafters = copies = [shutil.copyfile(path, tmp_path / path.name) for path in sources]
    [prompt] = trained.prompts(1, 30)
    with open_engine(model, ",".join(map(str, drafters)), draft_len=3, **devices) as engine:
        before = [answer(engine, prompt, drafters=[name]) for name in engine.info.drafters]
        assert all(accepted for _, accepted in before)
        for path in copies:
            path.write_bytes(b"\xff" * path.stat().st_size)
        engine.reset_cache()
        assert [answer(engine, prompt, drafters=[name]) for name in engine.info.drafters] == before


def load_meanwhile(files, change, pair, on=None, **options):
    """The change comes when some of the weights have been read."""
    waiting = [change]

    def progress(event):
        if event.stage == "load" and waiting:
            waiting.pop()(*pair)

    options = EngineOptions(str(files.model), draft=str(files.drafter), draft_len=3, context=256, threads=1, **options)
    return Engine(options, progress, device=on)


@pytest.mark.parametrize("change", OVERWRITES)
@pytest.mark.parametrize("which", [0, -1], ids=["the drafter", "the last part"])
def test_a_file_that_is_overwritten_during_the_load_is_an_error_that_names_it(files, device, change, which):
    with pytest.raises(LocalspecError, match=f"{files.pairs[which][1].name} changed while it was being read"):
        load_meanwhile(files, OVERWRITES[change], files.pairs[which], **device())


@pytest.mark.parametrize("change", MOVES)
def test_a_file_that_is_moved_during_the_load_is_still_the_one_that_loads(files, change):
    expected = answer(open_engine(files.model, files.drafter, draft_len=3))
    assert answer(load_meanwhile(files, MOVES[change], files.pairs[-1])) == expected


def test_the_next_load_takes_the_new_model(files, versions):
    with pytest.raises(LocalspecError, match="changed"):
        load_meanwhile(files, shutil.copyfile, files.pairs[1])
    for pair in files.pairs:
        shutil.copyfile(*pair)
    old, new = (answer(open_engine(version[0])) for version in versions)
    assert answer(open_engine(files.model)) == new != old
