"""The line of Lightning's that really races is exempt, and nothing else is."""

import pytest
import torch

import harness

pytestmark = pytest.mark.ranks(1, device="simcuda")
SOURCE = """
def setup_module(tensor):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)

def another(tensor):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)
"""
LIGHTNING = "/site-packages/lightning/fabric/strategies/ddp.py"


def function(filename, name):
    names = {"torch": torch}
    exec(compile(SOURCE, filename, "exec"), names)
    return names[name]


def test_the_line_may_race_with_what_comes_before_and_after(world):
    tensor = torch.ones(2, device="cuda")
    function(LIGHTNING, "setup_module")(tensor)
    assert tensor.sum().item() == 4


@pytest.mark.parametrize(("filename", "name"), [(LIGHTNING, "another"), ("ddp.py", "setup_module")])
def test_other_lines_may_not(world, filename, name):
    tensor = torch.ones(2, device="cuda")
    with pytest.raises(harness.StreamRace):
        function(filename, name)(tensor)


def test_it_hides_no_race_of_the_programs_own(world):
    tensor, own = torch.ones(2, device="cuda"), torch.ones(2, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        own.add_(1)
    function(LIGHTNING, "setup_module")(tensor)
    tensor.add_(1)
    with pytest.raises(harness.StreamRace):
        own.sum()
