import pytest

from tests.images.helpers import website
from tests.support.vision import write_smolvlm


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return write_smolvlm(tmp_path_factory.mktemp("models") / "tiny-vlm")


@pytest.fixture
def site():
    with website() as running:
        yield running
