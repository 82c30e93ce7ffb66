import pytest

from tests.support.whisper import write_whisper


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    """Its window is 6 s long."""
    return write_whisper(tmp_path_factory.mktemp("whisper"), seconds=6)
