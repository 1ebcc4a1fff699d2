"""SyncBatchNorm over the ranks' shares of a batch equals BatchNorm over the whole, on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import harness

pytestmark = pytest.mark.ranks(2, device=["simcuda", "cuda"])
convert = nn.SyncBatchNorm.convert_sync_batchnorm


def random_norm(kind, **options):
    norm = kind(3, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


@pytest.mark.parametrize(
    ("kind", "shape", "options", "shares", "layout"),
    [
        (nn.BatchNorm1d, (), {}, [3, 3], torch.contiguous_format),
        (nn.BatchNorm1d, (), {"momentum": None}, [1, 5], torch.contiguous_format),
        (nn.BatchNorm1d, (4,), {"affine": False}, [0, 6], torch.contiguous_format),
        (nn.BatchNorm2d, (2, 5), {}, [6, 0], torch.channels_last),
        (nn.BatchNorm2d, (2, 5), {"track_running_stats": False}, [2, 4], torch.channels_last),
        (nn.BatchNorm3d, (2, 1, 3), {"eps": 0.5}, [4, 2], torch.channels_last_3d),
    ],
    ids=["even", "one row", "empty first", "empty last", "no running stats", "3d"],
)
def test_shares_of_a_batch_normalize_as_the_whole(world, kind, shape, options, shares, layout):
    torch.manual_seed(world.seed)
    alone = random_norm(kind, **options)
    synced = convert(copy.deepcopy(alone)).to(world.device)
    for _ in range(2):
        whole = (torch.randn(6, 3, *shape) * 2 + 1).contiguous(memory_format=layout)
        grad = torch.randn_like(whole)
        share = whole.split(shares)[world.rank].to(world.device).requires_grad_()
        expected, actual = alone(whole.requires_grad_()), synced(share)
        expected.backward(grad)
        actual.backward(grad.split(shares)[world.rank].to(world.device))
        harness.assert_matches(actual, expected.split(shares)[world.rank])
        if len(share):
            assert actual.is_contiguous(memory_format=layout)
            harness.assert_matches(share.grad, whole.grad.split(shares)[world.rank])
    harness.assert_matches(synced, alone)
    for ours, theirs in zip(synced.parameters(), alone.parameters(), strict=True):
        total = torch.zeros_like(ours) if ours.grad is None else ours.grad
        dist.all_reduce(total)
        harness.assert_matches(total, theirs.grad)


def test_under_autocast_the_statistics_stay_in_float32(world):
    torch.manual_seed(world.seed)
    alone = random_norm(nn.BatchNorm2d)
    synced = convert(copy.deepcopy(alone)).to(world.device)
    whole, grad = (torch.randn(2, 4, 3, 2, 2) + 1).bfloat16()
    share = whole.chunk(2)[world.rank].to(world.device).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        actual = synced(share)
    actual.backward(grad.chunk(2)[world.rank].to(world.device))
    exact = whole.float().requires_grad_()
    expected = alone(exact)
    expected.backward(grad.float())
    dist.all_reduce(synced.weight.grad)
    harness.assert_matches(
        [actual, share.grad],
        [each.chunk(2)[world.rank].bfloat16() for each in (expected, exact.grad)],
    )
    harness.assert_matches([synced, synced.weight.grad], [alone, alone.weight.grad])


def test_statistics_gathered_with_one_count(world):
    torch.manual_seed(world.seed)
    whole = torch.randn(6, 3, 2)
    parts = whole.to(world.device).chunk(3)
    means, inverses = zip(*(torch.batch_norm_stats(part, 0.1) for part in parts), strict=True)
    actual = torch.batch_norm_gather_stats(
        parts[0], torch.stack(means), torch.stack(inverses), None, None, 0.1, 0.1, 4
    )
    variance, mean = torch.var_mean(whole, (0, 2), correction=0)
    harness.assert_matches(actual, (mean, (variance + 0.1).rsqrt()))


@pytest.mark.parametrize("shares", [[1, 4], [5, 0]], ids=["uneven", "empty"])
def test_ddp_with_unequal_shares(world, shares):
    torch.manual_seed(world.seed)
    alone = nn.Sequential(nn.Linear(2, 3, bias=False), random_norm(nn.BatchNorm1d), nn.Tanh())
    model = nn.parallel.DistributedDataParallel(convert(copy.deepcopy(alone)).cuda())
    whole = torch.randn(5, 2)
    # DDP averages over the ranks, so each rank's sum counts twice.
    for forward, x, weight in (
        (alone, whole, 1),
        (model, whole.split(shares)[world.rank].cuda(), 2),
    ):
        optimizer = torch.optim.SGD(forward.parameters(), lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            (forward(x).sum() * weight).backward()
            optimizer.step()
    harness.assert_matches(model.module, alone)


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def check_converted(world, make_norm):
    def build():
        return nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), make_norm(), nn.Conv2d(3, 2, 1))

    torch.manual_seed(world.seed)
    return harness.check_training(
        world,
        build,
        lambda model, world: nn.parallel.DistributedDataParallel(convert(model).cuda()),
        torch.randn(4, 2, 3, 3),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )


def test_conversion_that_drops_a_subclass_forward_is_caught(world):
    with pytest.raises(harness.TrainingMismatch, match="output"):
        check_converted(world, lambda: NormThenTanh(3))


def test_conversion_of_batch_norm_then_tanh_trains_as_one_process(world):
    check_converted(world, lambda: nn.Sequential(nn.BatchNorm2d(3), nn.Tanh()))
