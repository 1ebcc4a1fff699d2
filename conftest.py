"""How hard the suite tries, and on how many GPUs. ``--hypothesis-profile`` picks a profile."""

import argparse
import re
import signal

import pytest
from hypothesis import HealthCheck, settings

from harness.cuda import gpus
from harness.plugin.local import settings as harness_settings
from harness.plugin.local.collection import marker

# The clock-based checks measure the machine's load, and ranks outnumber its cores.
_UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}

settings.register_profile("quick", max_examples=25, derandomize=True, **_UNTIMED)
settings.register_profile("long", max_examples=2000, derandomize=False, **_UNTIMED)
settings.load_profile("quick")


def _parse_share(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no share. Write 1/3, 2/3 or 3/3, say.")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow sweeps")
    parser.addoption(
        "--thorough-share",
        type=_parse_share,
        metavar="I/N",
        help="run only the Ith of N shares of what --thorough adds",
    )
    parser.addoption(
        "--min-gpus",
        type=int,
        default=1,
        help="under --harness-no-skip=cuda, the GPUs that the runner must have (default: 1)",
    )


def pytest_configure():
    # A shell's background job ignores it, and so would each process that a test means to interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    left_out = _left_out(config, items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    _excuse_worlds_that_do_not_fit(config, items)


def _left_out(config, items):
    slow = {item for item in items if item.get_closest_marker("thorough")}
    if share := config.getoption("--thorough-share"):
        number, count = share
        added = [item for item in items if item in slow or "seeds" in item.fixturenames]
        # Dealt out in turn, since the cases of one test cost alike.
        return set(items) - set(added[number - 1 :: count])
    return set() if config.getoption("--thorough") else slow


def _excuse_worlds_that_do_not_fit(config, items):
    """A small runner passes without its larger cuda tests, and the summary counts them."""
    chosen = harness_settings.read(config)
    if "cuda" not in chosen.no_skip or not (present := gpus.count()):
        return
    for item in items:
        if (variant := marker.variant_if_any(item, chosen)) is None:
            continue
        world = variant.options.world
        is_too_large = world.size > max(present, config.getoption("--min-gpus"))
        if world.device == "cuda" and not world.share_gpu and is_too_large:
            reason = f"needs {world.size} GPUs, {present} present"
            item.add_marker(pytest.mark.xfail(reason=reason, run=False), append=False)


@pytest.fixture
def seeds(pytestconfig):
    is_thorough = any(map(pytestconfig.getoption, ("--thorough", "--thorough-share")))
    return range(20 if is_thorough else 1)
