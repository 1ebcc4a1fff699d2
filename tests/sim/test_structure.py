"""Rules for the simulator's own code, which the import contracts cannot state."""

import gc
import types

import pytest
import torch

import harness


def simulators_wrappers(function):
    while hasattr(function, "wrapper"):
        if getattr(function.wrapper, "__module__", "").startswith("harness.sim."):
            yield function.wrapper
        function = function.__wrapped__


@pytest.mark.ranks(1, device="simcuda", fresh=True)
def test_the_simulator_patches_each_function_once(world):
    torch.ones(1, pin_memory=True)  # which makes it patch some more
    gc.unfreeze()
    functions = [each for each in gc.get_objects() if type(each) is types.FunctionType]
    counts = [(each.__name__, len([*simulators_wrappers(each)])) for each in functions]
    assert ("wait", 1) in counts
    assert [name for name, count in counts if count > 1] == []


def test_the_name_sim_says_what_to_write_instead(suite):
    with pytest.raises(ValueError, match="write 'simcuda'"):
        harness.run(print, device="sim")
    result = suite("def test_it(): pass", "--harness-devices", "sim")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*'sim' has been removed: write 'simcuda'*"])
