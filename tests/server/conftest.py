import pytest
from server.running import running_server
from server.synthetic import make_synthetic_model

from localspec.cli.main import execute


@pytest.fixture(scope="session")
def synthetic_model(smollm_gguf, tmp_path_factory):
    return make_synthetic_model(smollm_gguf("Q8_0"), tmp_path_factory.mktemp("synthetic") / "synthetic.gguf")


@pytest.fixture(scope="session")
def scripted(synthetic_model):
    """It has one slot, so that a test can make requests wait."""
    allowed = ("--allow-host=desk.test", "--allow-origin=http://ui.test")
    with running_server(synthetic_model, "-c", 8192, "-np", 1, *allowed, scripted=True) as server:
        yield server


@pytest.fixture(scope="session")
def seeing_server(seeing):
    """Its model, m, sees images."""
    with running_server(seeing.path, "--mmproj", seeing.mmproj, "-c", 4096, "--alias=m", "--cache-disk=0") as server:
        yield server


@pytest.fixture
def localspec(capfd):
    """Runs a command line in this process. Gives its status, its output and its errors."""

    def call(*arguments):
        capfd.readouterr()
        return execute(list(map(str, arguments))), *capfd.readouterr()

    return call
