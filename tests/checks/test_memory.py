"""Peaks and leaks."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness

on_accelerators = pytest.mark.ranks(2, device=["simcuda", "cuda"], check_leaks=True)


@on_accelerators
def test_peak_and_retained(world):
    older = torch.ones(1024, device=world.device)
    with harness.watch_memory(world.device) as outer:
        assert (older.repeat(4)).numel() == 4096
        torch.cuda.reset_peak_memory_stats()
        with harness.watch_memory(world.device) as inner:
            kept = older + 1
    assert (inner.peak, inner.retained) == (kept.nbytes, kept.nbytes)
    assert (outer.peak, outer.retained) == (4 * kept.nbytes, kept.nbytes)


@on_accelerators
def test_sharding_really_cuts_memory(world):
    def peak(shard):
        with harness.watch_memory(world.device) as memory:
            model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
            for layer in model:
                shard(layer.to(world.device))
            shard(model)
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(1, 128, device=world.device)).sum().backward()
            optimizer.step()
        return memory.peak

    assert peak(fully_shard) < 0.6 * peak(lambda module: module)


def test_the_cpu_has_no_counter():
    with pytest.raises(ValueError, match="device='simcuda' or 'cuda'"), harness.watch_memory("cpu"):
        pass


def test_the_leak_check(suite):
    source = """
        pytestmark = pytest.mark.ranks(2, device="simcuda")
        CACHE = []
        @pytest.fixture
        def model(world): return torch.nn.Linear(2, 2, device=world.device)
        def test_leaks(world):
            if world.rank: CACHE.append(torch.ones(25, device="cuda:0"))
        @given(st.integers())
        def test_examples_leak(world, n): CACHE.append(torch.ones(1, device=world.device))
        def test_leaks_past_fixtures(model): CACHE.append(model)
        def test_cycle_and_fixture(world, model):
            cycle = [model(torch.ones(2, device=world.device))]
            cycle.append(cycle)
            cycle[0].sum().backward()
            dist.all_reduce(model.weight.grad)
    """
    suite(source, "--harness-devices=simcuda").assert_outcomes(passed=4)
    result = suite(None, "--harness-devices=simcuda", "--harness-check-leaks")
    result.assert_outcomes(passed=2, failed=2, errors=1)
    result.stdout.fnmatch_lines(
        ["E*leaked 100 bytes of device memory*", "E*Raised on rank 1 of 2."]
    )
