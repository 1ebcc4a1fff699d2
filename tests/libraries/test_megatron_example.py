"""The GPT of examples/megatron_gpt.py, which docs/compatibility.md lists."""

import re
from pathlib import Path

from one_process import needs

EXAMPLE = str(Path(__file__).parents[2] / "examples/megatron_gpt.py")
pytestmark = needs("megatron")


def test_its_loss_falls(simulate):
    output = simulate("torchrun", "--standalone", "--nproc-per-node", "2", EXAMPLE, "--tp", "2")
    first, _, last = map(float, re.findall(r"step \d: loss (.*)", output))
    assert last < 0.9 * first
