"""The engine in docs/parity.md runs. tests/test_docs.py leaves it out, as it needs accelerate."""

import re
from pathlib import Path

import pytest
from one_process import on_simcuda

PAGE = Path(__file__).parents[2] / "docs/parity.md"
pytestmark = on_simcuda("accelerate")[0]


def test_the_example(pytester):
    pytester.makepyfile("\n".join(re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)))
    result = pytester.runpytest_subprocess("--harness-devices=simcuda")
    assert result.ret == pytest.ExitCode.OK
    result.assert_outcomes(passed=1)
