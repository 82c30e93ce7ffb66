from tests.cli.conftest import clean_surroundings  # noqa: F401
