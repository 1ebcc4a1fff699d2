"""The examples in docs/engines.md run. tests/test_docs.py leaves them out, for their libraries."""

import re
from pathlib import Path

import pytest
from one_process import on_simcuda

PAGE = Path(__file__).parents[2] / "docs/engines.md"
pytestmark = on_simcuda("accelerate", "lightning", "deepspeed", "megatron")[0]


def test_the_examples(pytester):
    pytester.makepyfile("\n".join(re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)))
    result = pytester.runpytest_subprocess("--harness-devices=simcuda")
    assert result.ret == pytest.ExitCode.OK
    result.assert_outcomes(passed=6)
