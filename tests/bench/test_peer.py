from localspec.bench.peer_runner import PeerRunner
from localspec.bench.plan import make_plan
from localspec.engine.engine import Engine
from localspec.engine.requests import EngineOptions


def test_llama_cpp_gets_the_same_attached_drafters(trained, llama_cpp):
    options = EngineOptions(str(trained.target_with_mtp), draft=f"mtp,{trained.dflash2}", threads=1, context=512)
    with Engine(options) as engine:
        peer = PeerRunner(llama_cpp, engine.info, options)
    assert "draft-simple" not in peer.settings
    greedy = make_plan({}, 40, None, quick=False).sampling(0)
    for setting in ("draft-mtp", "draft-dflash n-max 7"):
        assert peer.reply(setting, trained.prompts(1, 30)[0], greedy, 40).accepted > 20
