"""How hard the suite tries. Choose a Hypothesis profile with ``--hypothesis-profile``."""

import pytest
from hypothesis import HealthCheck, settings

# The clock-based checks measure the machine's load, and ranks outnumber its cores.
_UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}

settings.register_profile("quick", max_examples=25, derandomize=True, **_UNTIMED)
settings.register_profile("long", max_examples=2000, derandomize=False, **_UNTIMED)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture
def seeds(pytestconfig):
    return range(20 if pytestconfig.getoption("--thorough") else 1)
