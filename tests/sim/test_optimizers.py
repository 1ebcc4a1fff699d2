"""The fused and foreach optimizers step as the CPU's plain ones do."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import harness

pytestmark = pytest.mark.ranks(2, device=["simcuda", "cuda"])


def twins(world):
    torch.manual_seed(world.seed)
    on_cpu = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    return on_cpu, copy.deepcopy(on_cpu).cuda(), torch.randn(4, 4)


def train(model, optimizer, batch, scaler=None, foreach=None):
    """With a scaler, the second of four steps overflows and is skipped."""
    for step in (0, 1, 2, 3) if scaler else (0, 2, 3):
        optimizer.zero_grad()
        loss = model(batch + step).square().mean()
        if scaler:
            scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
            if step != 3:  # or a fused optimizer has to unscale by itself
                scaler.unscale_(optimizer)
        else:
            loss.backward()
        if step != 3:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options", "speedups"),
    [
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}, {"fused": True}),
        (optim.AdamW, {"maximize": True}, {"fused": True, "capturable": True}),
        (optim.AdamW, {}, {"foreach": True, "capturable": True}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}, {"fused": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}, {"foreach": True}),
        (optim.NAdam, {}, {"foreach": False, "capturable": True}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value),
)
def test_steps_with_a_scaler_and_clipping(world, kind, options, speedups):
    on_cpu, model, batch = twins(world)
    train(on_cpu, kind(on_cpu.parameters(), 0.01, foreach=False, **options), batch, foreach=False)
    optimizer = kind(model.parameters(), 0.01, **options, **speedups)
    scaler = torch.amp.GradScaler("cuda", init_scale=8)
    train(model, optimizer, batch.cuda(), scaler)
    assert scaler.get_scale() == 4
    harness.assert_matches(model, on_cpu)
    harness.assert_on_device(optimizer, world.device)


def test_a_fused_optimizer_with_a_tensor_rate_under_fsdp2(world):
    on_cpu, model, batch = twins(world)
    train(on_cpu, optim.AdamW(on_cpu.parameters(), 0.01, foreach=False), batch, foreach=False)
    rate = torch.tensor(0.01, device="cuda")
    optimizer = optim.AdamW(fully_shard(model).parameters(), rate, fused=True)
    train(model, optimizer, batch.chunk(2)[world.rank].cuda())
    harness.assert_matches(model, on_cpu)


def test_foreach_is_the_default(world):
    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    _, model, batch = twins(world)
    with Spy():
        train(model, optim.Adam(model.parameters()), batch.cuda())
    assert {"_foreach_norm", "_foreach_addcdiv_"} <= seen
    assert "addcdiv_" not in seen
