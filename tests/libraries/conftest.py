import os

import pytest
import torch.nn.functional as F

_have_run = set()


@pytest.fixture(params=["first", "again"])
def twice(request, world):
    """Run a test twice on the same ranks, where its library finds what it cached the first time."""
    test = request.node.name.replace("first", "again")
    # Not by the option --dist, which xdist turns off inside its workers.
    is_whole_run = not (request.config.getoption("keyword") or "PYTEST_XDIST_WORKER" in os.environ)
    if request.param == "again" and is_whole_run:
        assert test in _have_run, "the ranks were replaced after the first run"
    _have_run.add(test)


@pytest.fixture
def torchs_own_linear(world):
    """DeepSpeed's ZeRO-3 replaces it for good, which would change the rounding of later tests."""
    linear = F.linear
    yield
    F.linear = linear


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
