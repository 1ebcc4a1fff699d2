"""CUDA's rules for the current device in threads and new ranks, and for forked processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import harness
from harness import seeds

on_both = pytest.mark.ranks(2, device=["simcuda", "cuda"])
# Python warns of a fork in a process with threads, and torch of more workers than cores.
forks = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def here():
    return torch.ones(1, device="cuda").get_device()


@on_both
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="a thread's locals are out of reach")
def test_backward_has_thread_locals_of_its_own(world):
    local, seen = threading.local(), []
    local.value = "caller"

    def hook(_):
        seen.append(getattr(local, "value", None))
        local.value = "hook"

    def run_backward(device):
        x = torch.ones(1, device=device, requires_grad=True)
        x.register_hook(hook)
        x.sum().backward()

    run_backward(world.device)
    run_backward(world.device)
    assert (seen, local.value) == ([None, "hook"], "caller")
    with torch.autograd.set_multithreading_enabled(False):
        run_backward(world.device)
    local.value = "caller"
    run_backward("cpu")
    assert seen[2:] == ["caller", "caller"]


@on_both
def test_a_new_thread_starts_on_device_0_and_the_default_stream(world):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert in_thread(lambda: torch.cuda.current_stream(world.device).cuda_stream) == 0
    assert (here(), in_thread(here), in_thread(torch.cuda.current_device)) == (world.rank, 0, 0)
    in_thread(lambda: torch.cuda.set_device(1 - world.rank))
    assert here() == world.rank


@pytest.mark.ranks(2, device="simcuda", init=False)
def test_a_rank_that_makes_its_own_group_starts_on_device_0(world):
    assert (here(), world.device.index) == (0, world.rank)


@pytest.mark.ranks(2, device="simcuda", init=False)
def test_the_generator_of_every_device_is_seeded_and_restored(world):
    def initial_seeds():
        return {generator.initial_seed() for generator in torch.cuda.default_generators}

    with seeds.seeded(7):
        assert initial_seeds() == {7}
    assert initial_seeds() == {seeds.derive(world.seed, world.rank)}


def test_a_forgotten_set_device_fails_in_all_gather_object():
    """pytorch issue 68973: each rank stages its object on cuda:0, and a real job hangs or fails."""

    def script(world, sets_device):
        if sets_device:
            torch.cuda.set_device(world.rank)
        dist.init_process_group("nccl")
        dist.all_gather_object(ranks := [None, None], world.rank)
        return ranks

    options = {"world_size": 2, "device": "simcuda", "init": False}
    with pytest.raises(dist.DistBackendError, match=r"Duplicate GPU.*cuda:0.*set_device"):
        harness.run(script, False, **options)
    assert harness.run(script, True, **options) == [[0, 1], [0, 1]]


@pytest.mark.ranks(2, device="simcuda", check_leaks=True)
@pytest.mark.parametrize("turn", range(2))
def test_a_tests_choices_do_not_reach_the_next(world, turn):
    assert (here(), torch.cuda.get_per_process_memory_fraction()) == (world.rank, 1)
    assert [torch.cuda.current_stream(index).cuda_stream for index in range(2)] == [0, 0]
    torch.cuda.set_per_process_memory_fraction(0.5)
    torch.cuda.set_stream(torch.cuda.Stream(1 - world.rank))
    assert here() == 1 - world.rank


@pytest.mark.ranks(2, device="simcuda")
def test_watch_memory_measures_another_ranks_device(world):
    other = torch.device("cuda", 1 - world.rank)
    with harness.watch_memory(other) as use:
        kept = torch.ones(250, device=other)
        torch.ones(500, device=other)
        torch.cuda.memory.reset_peak_memory_stats(other)
    assert (use.peak, use.retained, here()) == (3000, kept.nbytes, world.rank)


@on_both
def test_backward_runs_each_node_on_its_own_device(world):
    seen = []

    def watched(tensor):
        tensor.register_hook(lambda _: seen.append(here()))
        return tensor

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: seen.append(here()) or gradient)

    own, other = world.rank, 1 - world.rank
    leaf = watched(torch.ones(1, device=other, requires_grad=True))
    on_host = watched(Custom.apply(leaf).cpu())
    loss = watched(watched(on_host.cuda(own) * 2).cuda(other).sum())
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert seen == [other, own, own, other, other] * 2
    assert (here(), leaf.grad.item()) == (own, 4)

    seen.clear()
    in_thread(watched(torch.ones(1, device=own, requires_grad=True)).sum().backward)
    assert seen == [own]


@on_both
def test_a_callback_runs_on_the_collectives_device(world):
    x, seen, done = torch.ones(1, device=world.device), [], threading.Event()
    for _ in range(20):  # some are still running when their callback is attached
        assert (
            dist.all_reduce(x, async_op=True).get_future().then(lambda _: here()).wait() == here()
        )
    future = dist.all_reduce(x, async_op=True).get_future()
    in_thread(lambda: future.add_done_callback(lambda _: (seen.append(here()), done.set())))
    assert done.wait(30) and seen == [world.rank]


@on_both
def test_a_ddp_hook_and_its_callback_run_on_the_models_device(world):
    seen = []

    def hook(state, bucket):
        seen.append(here())
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] / torch.full((1,), 2, device="cuda"))

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    model.register_comm_hook(None, hook)
    model(torch.ones(1, device="cuda")).sum().backward()
    assert (seen, model.module.bias.grad.item()) == ([world.rank], 1)


@pytest.mark.parametrize("started", ["in the block", "before it"])
@pytest.mark.ranks(2, device="simcuda")
def test_watch_devices_sees_a_thread_that_forgot_set_device(world, started):
    def prefetch(sets_device):
        if sets_device:
            torch.cuda.set_device(world.device)
        return torch.ones(1).cuda().item()

    def report(sets_device):
        with ThreadPoolExecutor(1) as pool:
            if started == "before it":
                pool.submit(int).result()
            try:
                with harness.watch_devices(world.device):
                    pool.submit(prefetch, sets_device).result()
            except AssertionError as error:
                return str(error)
        return ""

    assert report(sets_device=True) == ""
    if world.rank == 1:
        assert "made a tensor on cuda:0" in report(sets_device=False)
        assert "return torch.ones(1).cuda().item()" in report(sets_device=False)


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_watch_devices_sees_a_cpu_tensor_that_a_new_thread_keeps(world):
    start = threading.Thread.start
    with (
        pytest.raises(AssertionError, match="made a tensor on cpu"),
        harness.watch_devices(world.device),
    ):
        kept = in_thread(lambda: torch.ones(1))
    with harness.watch_devices(world.device):
        kept = in_thread(lambda: torch.ones(1).to(world.device))
    assert kept.device == world.device and threading.Thread.start is start


@forks
@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_cuda_in_a_forked_worker_raises(world):
    def attempt(_):
        errors = []
        for use in (here, torch.ones(1).cuda, torch.cuda.synchronize, torch.cuda.Stream):
            with pytest.raises(RuntimeError) as caught:
                use()
            errors.append(str(caught.value))
        with pytest.raises(RuntimeError):
            inherited + 1
        return errors, torch.cuda.is_initialized(), torch.cuda.device_count()

    inherited = torch.ones(1, device=world.device)
    loader = DataLoader([0], num_workers=1, collate_fn=attempt, multiprocessing_context="fork")
    ((errors, is_initialized, count),) = loader
    assert ["forked" in error for error in errors] == [True] * 4
    assert (is_initialized, count) == (False, 2)


@forks
@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_a_loader_with_workers_and_pinned_memory(world):
    data = TensorDataset(torch.arange(4.0))
    loader = DataLoader(data, 2, num_workers=1, pin_memory=True, multiprocessing_context="fork")
    with harness.watch_devices(world.device):
        batches = [batch for (batch,) in loader]
        moved = [batch.cuda(non_blocking=True) for batch in batches]
    assert [batch.is_pinned() for batch in batches] == [True, True]
    assert torch.cat(moved).tolist() == [0, 1, 2, 3]
