"""``torch.cuda.set_sync_debug_mode`` objects where CUDA would."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

pytestmark = [
    pytest.mark.ranks(2, device=["simcuda", "cuda"]),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]
WORDS = "called a synchronizing CUDA operation"


@contextlib.contextmanager
def mode(name):
    torch.cuda.set_sync_debug_mode(name)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_wait_for_a_stream_raises_or_warns(world):
    x = torch.ones(4, device=world.device)
    for waits in (
        lambda: x[0].item(),
        lambda: bool(x[0]),
        x.tolist,
        x.cpu,
        x.nonzero,
        x.unique,
        lambda: x[x > 0],
        lambda: torch.ones(2).to(world.device),
        lambda: torch.tensor([1.0], device=world.device),
        torch.cuda.current_stream().synchronize,
    ):
        with mode("error"), pytest.raises(RuntimeError, match=WORDS):
            waits()
        with mode("warn"), pytest.warns(UserWarning, match=WORDS) as caught:
            waits()
        assert __file__ in {each.filename for each in caught}


def test_other_work_and_other_waits_pass(world):
    x, pinned = torch.ones(4, device=world.device), torch.ones(4).pin_memory()
    with mode("error"):
        assert torch.cuda.get_sync_debug_mode() == 2
        y = torch.where(x > 0, x, 2) + pinned.to(world.device, non_blocking=True)
        dist.all_reduce(y)
        pinned.copy_(y, non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        torch.cuda.synchronize()
    assert pinned.tolist() == [4.0] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_a_training_step_has_no_wait(world, fused):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(world.device)
    model = fully_shard(layer, mesh=world.mesh())
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    batch, before = torch.randn(2, 4, 16).to(world.device), model.linear1.weight.clone()
    for name in ("default", "error"):
        with mode(name):
            model(batch).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert not torch.equal(model.linear1.weight.to_local(), before.to_local())


@pytest.mark.parametrize("turn", range(2))
def test_the_mode_ends_with_its_test(world, turn):
    assert torch.cuda.get_sync_debug_mode() == 0
    torch.cuda.set_sync_debug_mode("error")
