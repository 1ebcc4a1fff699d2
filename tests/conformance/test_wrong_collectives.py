"""The properties can fail: each wrong collective is caught and shrunk, and its twin passes."""

import math
import re
import shutil

import pytest
import torch
import wrong_collectives
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import strategies as hs

FAMILIES = {family[0].__name__: family for family in wrong_collectives.FAMILIES}
BUGS = {bug: name for name, family in FAMILIES.items() for bug in family[3]}

PROPERTY = """
    from harness import strategies as hs
    from wrong_collectives import FAMILIES

    make, name, options, _ = next(each for each in FAMILIES if each[0].__name__ == {family!r})
    collective = make({bug!r})

    @pytest.mark.ranks(3, device={device!r})
    @settings(max_examples=100, report_multiple_bugs=False)
    @given(call=hs.collective_calls(3, name, accepted_by=collective, **options))
    def test_it(world, call):
        harness.check_collective(world, collective, call)
"""


@pytest.mark.parametrize("bug", BUGS)
def test_a_wrong_collective_is_caught_and_shrunk(suite, pytester, bug):
    shutil.copy(wrong_collectives.__file__, pytester.path)
    device = "simcuda" if "CPU" in bug else "cpu"
    source = PROPERTY.format(family=BUGS[bug], bug=bug, device=device)
    result = suite(source, f"--harness-devices={device}", "--tb=short")
    result.assert_outcomes(failed=1)
    verdicts = "differs from the reference|CollectiveMismatch|Deadlock|is not part of group"
    assert re.search(verdicts, result.stdout.str())
    code = re.search(r"call=(CollectiveCall\(.*\)),\n", result.stdout.str())[1]
    call = eval(code, {"CollectiveCall": harness.CollectiveCall, "torch": torch})
    assert math.prod(call.shape) <= 4 and len(repr(call)) < 130


@pytest.mark.ranks(3, device="simcuda")
@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_its_twin_passes(world, family, data):
    make, name, options, _ = FAMILIES[family]
    collective = make(None)
    call = data.draw(hs.collective_calls(world.size, name, accepted_by=collective, **options))
    harness.check_collective(world, collective, call)
