import hashlib
import os
import shutil
import sys
import uuid
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before numpy loads: tiny matrices only lose by threads

import pytest

from tests.support import SMOLLM2, ReferenceExecutor, tiny


@pytest.fixture(scope="session", autouse=True)
def weight_cache(tmp_path_factory):
    """Keeps packed weights out of the user's own cache, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("weight-cache")
        patch.setenv("OCTAVO_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def shared_state_home(tmp_path_factory):
    """Keeps the default --state-dir out of the user's home, for servers that several tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """No test sees the state of another. The folder is made by the first server that needs it."""
    folder = tmp_path_factory.getbasetemp() / "states" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


def _tiny_model(family, config, tmp_path_factory):
    """Kept between runs in pytest's cache, since importing Transformers takes longer than most tests."""
    folder = tmp_path_factory.mktemp("models") / f"tiny-{family}"
    if not hasattr(config, "cache"):
        return tiny.write_model(folder, family)
    recipe = Path(tiny.__file__).read_text() + version("transformers") + sys.version
    kept = config.cache.mkdir("tiny-models") / f"{family}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    if not kept.exists():
        draft = tiny.write_model(kept.with_suffix(f".{os.getpid()}"), family)
        try:
            draft.rename(kept)
        except OSError:  # another run got there first
            shutil.rmtree(draft)
    return shutil.copytree(kept, folder)


@pytest.fixture(scope="session")
def tiny_llama(pytestconfig, tmp_path_factory):
    """A model's folder, shared by all tests: copy it before changing it."""
    return _tiny_model("llama", pytestconfig, tmp_path_factory)


@pytest.fixture(scope="session")
def tiny_qwen2(pytestconfig, tmp_path_factory):
    return _tiny_model("qwen2", pytestconfig, tmp_path_factory)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real model, downloaded once."""
    from octavo.loader.hub import resolve_model

    return resolve_model(SMOLLM2, weights=True)


@pytest.fixture
def reference_backend(monkeypatch):
    """Makes `open_executor`, and so `LLM` and the server, use a `ReferenceExecutor`. Gives the list of those made."""
    made = []

    def load(part, **placement):
        made.append(ReferenceExecutor(*part))
        return made[-1]

    monkeypatch.setattr("octavo.distributed.loading.load_backend", load)
    return made
