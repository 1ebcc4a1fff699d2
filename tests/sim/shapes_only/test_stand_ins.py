"""Big tensors have no values, small ones keep theirs, and no check is fooled."""

import copy
import gc
import math
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import cuda, nn

import harness
from harness.stand_ins import lacks_values

GIB = 2**30
one_rank = pytest.mark.ranks(1, shapes_only=True)
two_ranks = pytest.mark.ranks(2, shapes_only=True)


def big(*shape, **options):
    return torch.randn(shape or (4096, 4096), **{"device": "cuda"} | options)


def resident():
    return psutil.Process().memory_info().rss


def refused():
    return pytest.raises(harness.HarnessError, match="needs true values")


@one_rank
def test_a_full_card_takes_no_ram(world):
    before, weights = resident(), big(15, GIB)
    assert math.isfinite((weights[0] * 2).sum().item())
    with pytest.raises(torch.OutOfMemoryError):
        big(5, GIB)
    on_host = weights.cpu(), weights[0].cpu().pin_memory(), nn.Linear(2**17, 2**17).bfloat16()
    copies = copy.deepcopy(on_host[2]), torch.empty(GIB, pin_memory=True).copy_(weights[1])
    assert on_host[1].is_pinned() and copies[0].weight.data_ptr() != on_host[2].weight.data_ptr()
    assert resident() - before < GIB / 4


@one_rank
def test_what_steers_a_job_keeps_its_values(world):
    ids = torch.arange(2**20).cuda()
    mask = (ids % 2 == 0).float()
    harness.assert_matches([ids[-1], mask.sum()], [2**20 - 1, 2.0**19])
    small, large = torch.ones(4, device="cuda"), big()
    torch._foreach_mul_([large, small], 3)
    harness.assert_matches(small, torch.full((4,), 3.0))
    assert large[ids[:4096] < 5].shape == (5, 4096)
    assert large.masked_select(ids[:4096] < 2).shape == (8192,)


@one_rank
def test_a_tensor_of_one_number_remembers_it(world):
    zeros, threes = torch.zeros(2**26, device="cuda"), torch.full((2**26,), 3.0, device="cuda")
    harness.assert_matches([zeros.sum(), (threes * 2).mean(), threes[7]], [0.0, 6.0, 3.0])
    harness.assert_matches(torch.ones(2**17, device="cuda").norm() ** 2, 2.0**17)
    threes[0] = 4
    assert lacks_values(threes[7] + 0)


@one_rank
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_touching_missing_values_is_no_crash(world, device):
    x = big(512, 512).to(device)
    assert np.isfinite(x.cpu().numpy()).all() and np.from_dlpack(x.cpu()).shape == x.shape
    assert len(x.tolist()) == 512 and "tensor(" in repr(x) and x.isfinite().all()
    assert x.unique().ndim == x.nonzero().ndim - 1 == 1 and x.sort().indices.max() == 511
    assert math.isfinite((x[0] - x[0].mean()).div(x[0].std()).sum())
    assert x.resize_(1024, 1024).untyped_storage().nbytes() == 2**22
    for bounds in ((-2, 2), (0.1, 2), (1.5, 1.6)):
        nn.init.trunc_normal_(x, a=bounds[0], b=bounds[1])


@two_ranks
def test_a_scaled_and_clipped_step(world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4096, 4096).cuda())
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = F.cross_entropy(model(big()), torch.arange(4096, device="cuda"))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state[model.module.weight]["step"] == 1 and scaler.get_scale() == 2**16
    first, second = world.gather((loss.item(), norm.item()))
    assert first == second and all(map(math.isfinite, first))


@one_rank
def test_mistakes_still_raise(world):
    with pytest.raises(RuntimeError, match="same device"):
        big() + big(device="cpu")
    with pytest.raises(RuntimeError, match=r"reduction dim|cannot be multiplied"):
        big() @ big(1000, 4096)
    with pytest.raises(RuntimeError, match="same dtype"):
        big() @ big().half()
    x = big()
    with pytest.raises(harness.StreamRace), cuda.stream(cuda.Stream()):
        x.sum()
    with pytest.raises(torch.AcceleratorError, match="index 4096 is out of bounds"):
        F.embedding(torch.tensor([4096], device="cuda"), x)


def test_a_mismatch_and_a_deadlock_are_still_found():
    def mismatch(world):
        dist.all_reduce(big(4096, 4096 + world.rank))

    def deadlock(world):
        dist.recv(big(), 1 - world.rank)

    def early_return(world):
        world.rank or dist.all_reduce(big())

    faults = harness.CollectiveMismatch, harness.Deadlock, harness.Deadlock
    for job, fault in zip((mismatch, deadlock, early_return), faults, strict=True):
        with pytest.raises(fault):
            harness.run(job, device="simcuda", shapes_only=True)


@two_ranks
def test_no_check_passes_on_a_stand_in(world):
    x = big()
    loss = x.mean()
    for each in (x, loss, loss.cpu() * 2, torch.zeros(1).add_(loss.cpu()), loss.item()):
        with refused():
            harness.assert_matches(each, each)
        with refused():
            harness.assert_replicated(each)
    for check in (
        lambda: harness.assert_distinct(x),
        lambda: torch.testing.assert_close(loss, loss),
        lambda: harness.check_training(None, None, None, None),
    ):
        with refused():
            check()


@pytest.mark.ranks(2, shapes_only=True, verify=True)
def test_verify_recomputes_only_true_values(world):
    dist.all_reduce(torch.ones(2, device="cuda"))
    with refused():
        dist.all_reduce(big().mean())


@pytest.mark.ranks(2, shapes_only=True, backend="cpu:gloo,cuda:nccl")
@pytest.mark.parametrize("way", ["broadcast", "message", "gloo", "object"])
@pytest.mark.parametrize("is_true", [True, False])
def test_a_peer_learns_whether_it_got_a_stand_in(world, way, is_true):
    x = torch.zeros((), device="cuda")
    if world.rank == 0:
        x += 7 if is_true else big().sum()
    if way == "message":
        dist.recv(x, 0) if world.rank else dist.send(x, 1)
    elif way == "object":
        dist.broadcast_object_list(box := [x.cpu()], 0)
        x = box[0]
    else:
        dist.broadcast(x := x.cpu() if way == "gloo" else x, 0)
    assert (lacks_values(x + 1), x.item()) == (not is_true, 7 if is_true else 1)


@two_ranks
def test_a_large_object_arrives_whole(world):
    dist.all_gather_object(
        gathered := [None, None],
        bytes([world.rank + 1]) * 9 * 2**20,
    )
    assert [each[-1] for each in gathered] == [1, 2]


def route(world):
    scores = big(8192, 64).softmax(-1)
    chosen = scores.topk(2).indices
    as_megatron = torch.zeros_like(scores).scatter(1, chosen, 1.0).bool().sum(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = chosen.flatten().bincount(minlength=64).tolist()
    assert as_megatron.tolist() == counts and "may decide a shape" in str(caught[0].message)
    return counts


def test_a_router_is_balanced_unless_asked_for_the_worst():
    options = {"world_size": 1, "device": "simcuda", "shapes_only": True}
    assert harness.run(route, **options) == [[256] * 64]
    assert harness.run(route, **options, routing="worst") == [[8192] * 2 + [0] * 62]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "cpu", "shapes_only": True}, "shapes_only is for simulated GPUs"),
        ({"device": "simcuda", "shapes_only": "yes"}, "must be True or False"),
        ({"device": "simcuda", "routing": "worst"}, "needs shapes_only=True"),
        ({"device": "simcuda", "shapes_only": True, "routing": "bad"}, "'balanced' or 'worst'"),
    ],
)
def test_bad_options(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        harness.RankPool(**options)


@pytest.mark.ranks(1, device="simcuda", gpu_memory="1000TiB")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_with_values_a_job_too_large_for_the_host_is_told_the_way(world, device):
    with pytest.raises((harness.HarnessError, RuntimeError)) as caught:
        torch.zeros(
            2 * psutil.virtual_memory().total + psutil.swap_memory().total,
            dtype=torch.uint8,
            device=device,
        )
    assert "--shapes-only" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@one_rank
def test_numbers_that_are_equal_but_of_other_types_get_their_own_plans(world):
    mask = big() > 0
    dtypes = [(mask * number).dtype for number in (True, 1, 1.0)]
    assert dtypes == [torch.bool, torch.int64, torch.float32]


@one_rank
def test_an_op_leaves_nothing_for_the_collector(world):
    x = big()
    (x @ x + 1).topk(2)  # whose first calls make their plans
    gc.collect()
    (x @ x + 1).topk(2)
    assert gc.collect() == 0
