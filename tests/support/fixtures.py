import pytest


def each_of(values):
    """A fixture that runs a test once for each value. It has the name that it is assigned to."""

    @pytest.fixture(params=values, ids=str)
    def value(request):
        return request.param

    return value
