import pytest


@pytest.fixture(params=[0, 1], ids=["unsampled", "sampled"])
def rate(request):
    return request.param
