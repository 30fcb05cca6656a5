import gc
import os
import sys

import pytest

# Test processes run side by side, and PyTorch's threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The compiler checks its graph and its plan after every pass.
os.environ.setdefault("RUSHLIGHT_VERIFY", "1")


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """The collector would spend a tenth of the run on the objects that imports have left."""
    gc.freeze()
    gc.set_threshold(20_000)
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    os.environ["RUSHLIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def many_processors():
    """Tests get all the threads that they ask for, however small the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rushlight.runtime.processors.usable_processors", lambda: 256)
        yield


@pytest.fixture(autouse=True)
def seeded():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
