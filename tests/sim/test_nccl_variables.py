"""What NCCL's groups read from the environment, and the complex numbers that they refuse."""

import math

import pytest
import torch
import torch.distributed as dist

import harness


def group_under(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return dist.new_group()


@pytest.mark.ranks(1, device=["simcuda", "cuda"], fresh=True)
def test_a_flag_that_is_neither_on_nor_off_is_refused(world, monkeypatch):
    with pytest.raises(RuntimeError, match="Invalid value for environment variable"):
        group_under(monkeypatch, TORCH_NCCL_BLOCKING_WAIT="on")


def test_the_nan_check_looks_at_what_a_rank_contributes():
    def communicate(world, flag, call):
        with pytest.MonkeyPatch.context() as monkeypatch:
            group = group_under(monkeypatch, TORCH_NCCL_NAN_CHECK=flag)
        call(torch.tensor([1.0, math.nan if world.rank else 2], device=world.device), group=group)

    harness.run(communicate, "0", dist.all_reduce, device="simcuda")
    harness.run(communicate, "1", lambda x, group: dist.broadcast(x, 0, group), device="simcuda")
    for call in (dist.all_reduce, lambda x, group: dist.broadcast(x, 1, group)):
        with pytest.raises(RuntimeError, match="TORCH_NCCL_NAN_CHECK found a NaN"):
            harness.run(communicate, "1", call, device="simcuda")


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_complex_numbers_are_scattered_only_as_pairs_of_reals(world):
    whole = torch.full((2,), 1 + 2j, device=world.device)
    own = whole.new_zeros(1)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    with pytest.raises(TypeError, match="data type is not supported for NCCL"):
        scatter(own, whole)
    scatter(torch.view_as_real(own), torch.view_as_real(whole))
    dist.all_reduce(whole)
    assert own.item() == whole[0].item() == 2 + 4j
