"""simcuda's process groups answer as NCCL's do, and keep its rules about devices."""

import copy
import datetime
import gc
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import harness

started = pytest.mark.ranks(2, device="simcuda")


def own_group(body, *args, size=2, **options):
    """The body starts on device 0 with no group, as a script under torchrun does."""

    return harness.run(body, *args, world_size=size, device="simcuda", init=False, **options)


def total(device, group=None):
    dist.all_reduce(x := torch.ones(1, device=device), group=group)
    return x.item()


def backend_of(group):
    return group._get_backend(torch.device("cuda"))


@started
def test_the_default_group_is_a_bound_nccl(world):
    group = dist.group.WORLD
    backend = backend_of(group)
    assert dist.get_backend() == group.name() == backend.name() == world.backend == "nccl"
    assert dist.is_nccl_available() and isinstance(backend, dist.ProcessGroupNCCL)
    assert group.bound_device_id == backend.bound_device_id == world.device
    assert torch.cuda.nccl.version() == backend.get_runtime_nccl_version() >= (2, 10)
    dist.barrier()
    group.barrier().wait()
    dist.all_gather_object(ranks := [None, None], world.rank)
    assert ranks == [0, 1]
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        total("cpu")
    with pytest.raises(dist.DistBackendError, match=f"constrained to cuda:{world.rank}"):
        total(f"cuda:{1 - world.rank}")


@started
def test_options_reach_the_backend(world):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    with pytest.raises(AttributeError):
        options.config.max_cats = 4
    twin = copy.deepcopy(options)
    twin.config.max_ctas = 8
    group = dist.new_group(pg_options=options)
    kept = backend_of(group).options
    assert (kept.backend, kept.is_high_priority_stream, kept.config.max_ctas) == ("nccl", True, 4)
    assert (dist.get_backend(group), group.bound_device_id) == ("nccl", world.device)
    assert total(world.device, group) == 2
    group.set_timeout(datetime.timedelta(hours=1))
    assert backend_of(group).options._timeout == datetime.timedelta(hours=1)


@pytest.mark.ranks(4, device="simcuda", verify=True)
def test_splits_and_meshes(world):
    for _ in range(2):  # the second gets the first one's name
        part = dist.split_group(split_ranks=[[0, 1, 3]])
        if world.rank == 2:
            assert not isinstance(part, dist.ProcessGroup)
        else:
            assert dist.get_process_group_ranks(part) == [0, 1, 3]
            assert (backend_of(part).name(), total(world.device, part)) == ("nccl", 3)
            dist.destroy_process_group(part)
    dist.new_group([0])  # after which the ranks' hashed names differ in some versions of torch
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    for name, expected in (("dp", [2, 4, 2, 4]), ("tp", [1, 1, 5, 5])):
        x = torch.tensor([world.rank], device=world.device)
        dist.all_reduce(x, group=mesh.get_group(name))
        assert (x.item(), dist.get_backend(mesh.get_group(name))) == (expected[world.rank], "nccl")


def test_a_split_that_one_rank_leaves_out_is_a_deadlock():
    def split(world):
        if world.rank == 0:
            dist.split_group(split_ranks=[[0, 1]])
        dist.barrier()

    with pytest.raises(harness.Deadlock, match=r"split_group\(\[0, 1\]\)"):
        harness.run(split, device="simcuda")


@started
def test_a_destroyed_group_refuses_calls_and_leaves_nothing_behind(world):
    def threads():
        return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 0

    before = threads()
    for make in (dist.new_group, lambda: dist.split_group(split_ranks=[[0, 1]])) * 5:
        group = make()
        dist.all_reduce(torch.ones(1, device=world.device), dist.ReduceOp.MAX, group)
        world.gather(None)
        backend = weakref.ref(backend_of(group))
        dist.destroy_process_group(group)
        del group
        assert backend() is None
    gc.collect()
    assert threads() <= before + 2


class SlowToRead(dist.Store):
    def __init__(self, store, seconds):
        super().__init__()
        self.store, self.seconds = store, seconds

    def get(self, key):
        time.sleep(self.seconds)
        return self.store.get(key)

    def set(self, key, value):
        self.store.set(key, value)

    def add(self, key, amount):
        return self.store.add(key, amount)

    def wait(self, *arguments):
        self.store.wait(*arguments)


@pytest.mark.ranks(3, device="simcuda", init=False)
@pytest.mark.parametrize("slow_rank", range(3))
def test_a_rank_may_leave_an_unused_group_while_a_peer_connects(world, tmp_path, slow_rank):
    store = SlowToRead(dist.FileStore(str(tmp_path / "store")), 0.2 * (world.rank == slow_rank))
    dist.init_process_group("nccl", store=store, rank=world.rank, world_size=world.size)
    assert dist.get_backend() == "nccl"
    dist.destroy_process_group()


@pytest.mark.ranks(2, device="simcuda", verify=False)
def test_abort_ends_a_waiting_call_and_refuses_later_ones(world):
    group = dist.new_group()
    x = torch.ones(1, device=world.device)
    work = None if world.rank else dist.all_reduce(x, group=group, async_op=True)
    if work is not None:
        group.abort()
        with pytest.raises(RuntimeError):
            work.wait()
    world.gather(None)
    group.shutdown()
    with pytest.raises(dist.DistBackendError, match="communicator was aborted on rank"):
        dist.all_reduce(x, group=group)
    backend_of(dist.group.WORLD).allreduce([x.fill_(1)]).wait()
    assert x.item() == 2


@started
def test_a_group_that_torch_would_wrap_for_debugging(world):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    assert (backend_of(group).name(), total(world.device, group)) == ("nccl", 2)


@started
def test_a_gloo_group_is_gloo_on_any_device(world):
    group = dist.new_group(backend="gloo")
    assert dist.get_backend(group) == backend_of(group).name() == "gloo"
    assert total("cpu", group) == total(world.device, group) == total("cuda:0", group) == 2
    dist.barrier(group)
    dist.monitored_barrier(group)
    work = dist.all_reduce(torch.ones(1, device="cuda:0"), group=group, async_op=True)
    assert work.get_future().wait()[0].device == torch.device("cuda:0")
    dist.all_reduce(sparse := torch.eye(2, device=world.device).to_sparse(), group=group)
    assert sparse.to_dense().tolist() == [[2, 0], [0, 2]]
    with pytest.raises(RuntimeError, match="gloo cannot send or receive"):
        dist.send(torch.ones(1, device=world.device), 1 - world.rank, group)


@pytest.mark.filterwarnings("ignore:barrier")
def test_each_way_to_start_and_to_start_again():
    def start(world):
        found = []
        for backend, device_id in (
            ("nccl", None),
            ("nccl", world.device),
            ("cpu:gloo,cuda:nccl", world.device),
            (None, world.rank),
            (None, None),
        ):
            torch.cuda.set_device(0)
            dist.init_process_group(backend, device_id=device_id)
            group = dist.group.WORLD
            dist.barrier()  # which guesses the device from the rank, if it must
            torch.cuda.set_device(world.rank)
            assert (group.name(), backend_of(group).name(), total("cuda")) == ("nccl", "nccl", 2)
            assert group.bound_device_id == (None if device_id is None else world.device)
            if ":" in str(backend):
                part = dist.split_group(split_ranks=[[0, 1]])
                assert total("cpu") == total("cpu", part) == total("cuda", part) == 2
            found.append(dist.get_backend())
            world.gather(None)
            dist.destroy_process_group()
        return found[:4]

    assert own_group(start) == [["nccl", "nccl", "cpu:gloo,cuda:nccl", "nccl"]] * 2


@pytest.mark.filterwarnings("ignore:barrier")
def test_a_rank_may_use_any_device():
    def shifted(world):
        dist.init_process_group("nccl")
        dist.barrier()
        torch.cuda.set_device((world.rank + 1) % world.size)
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
        model(torch.full((2,), float(world.rank), device="cuda")).sum().backward()
        assert model.module.weight.grad.unique().tolist() == [1]
        dist.broadcast(x := torch.tensor([world.rank], device=world.device), 1)
        assert x.item() == 1

    harness.run(shifted, world_size=3, device="simcuda", init=False, verify=True)


def gather_objects(world):
    dist.all_gather_object([None] * world.size, world.rank)


def exchange(world):
    (dist.recv if world.rank else dist.send)(torch.ones(1, device="cuda"), 1 - world.rank)


@pytest.mark.parametrize("verify", [None, False])
def test_every_member_is_told_of_a_shared_device(verify):
    def forget_set_device(world):
        refused = pytest.raises(dist.DistBackendError, match=r"Duplicate GPU.*cuda:0.*set_device")
        with refused:
            dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        world.gather(None)
        dist.init_process_group("nccl")
        for call in (exchange, gather_objects):
            with refused:
                call(world)
        torch.cuda.set_device(world.rank)
        exchange(world)
        gather_objects(world)

    own_group(forget_set_device, verify=verify)


@pytest.mark.filterwarnings("ignore:barrier")
def test_a_shared_device_shows_after_a_barrier_has_guessed_right():
    def forget_set_device(world):
        dist.init_process_group("nccl")
        dist.barrier()
        dist.broadcast_object_list([world.rank])

    with pytest.raises(dist.DistBackendError, match=r"Duplicate GPU.*cuda:0.*set_device"):
        own_group(forget_set_device)


@started
def test_only_a_groups_first_call_costs_an_extra_one(world):
    group = dist.new_group()
    before = group._get_sequence_number_for_group(), group.get_group_store().num_keys()
    world.gather(None)
    for _ in range(3):
        total(world.device, group)
    after = group._get_sequence_number_for_group(), group.get_group_store().num_keys()
    assert after[0] - before[0] == 3 and after[1] == before[1]


def test_a_length_that_moves_to_the_gpu_only_under_nccl():
    """As in mistral-inference, issue 252."""

    def share_prompt(world, is_fixed):
        length = torch.tensor([7 * (world.rank == 0)])
        if is_fixed and dist.get_backend() == "nccl":
            length = length.cuda()
        dist.broadcast(length, src=0)
        return length.item()

    assert harness.run(share_prompt, True, device="simcuda") == [7, 7]
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        harness.run(share_prompt, False, device="simcuda")


def test_a_failing_rank_frees_its_peer(tmp_path):
    def fail(world):
        if world.rank == 0:
            raise KeyError("the cause")
        try:
            total(world.device)
        except RuntimeError:
            (tmp_path / "freed").touch()
            raise

    with pytest.raises(KeyError, match="the cause"):
        harness.run(fail, device="simcuda")
    assert (tmp_path / "freed").exists()


def test_no_test_inherits_an_aborted_default_group():
    harness.run(lambda world: dist.group.WORLD.abort(), device="simcuda")
    assert harness.run(lambda world: total(world.device), device="simcuda") == [2, 2]
