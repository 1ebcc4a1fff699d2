"""The paths that only NCCL takes, run over gloo. They show the logic, and not NCCL's own part."""

import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import harness
from harness import backends, devices
from harness.collectives import comparison
from harness.collectives.calls import Call
from harness.collectives.in_rank import hazards, nccl
from harness.rank import runtime


def run_as_on_nccl(body, *args, **options):
    def run(world):
        backends.GLOO = dataclasses.replace(backends.GLOO, is_stream_ordered=True)
        return body(world, *args)

    return harness.run(run, fresh=True, **options)


def miscount_sums():
    """The backend then gets other values than the call was made with."""
    interceptor = runtime.current().interceptor
    check_and_launch = interceptor._check_and_launch

    def corrupt(known, reader, inputs, outputs, launch, args):
        def launch_wrongly(*arguments):
            if known.prepared.call.name in ("all_reduce", "send"):
                inputs[0].data.add_(1)
            return launch(*arguments)

        return check_and_launch(known, reader, inputs, outputs, launch_wrongly, args)

    interceptor._check_and_launch = corrupt


def launched_early(world):
    """Correct, and it would hang if the launch blocked."""
    x = torch.ones(2)
    work = None if world.rank else dist.all_reduce(x, async_op=True)
    world.gather(None)
    (work or dist.all_reduce(x, async_op=True)).wait()


def train(hook):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    if hook:
        model.register_comm_hook(None, hook)
    model(torch.ones(2)).sum().backward()


def batch(world, waits=True):
    """As batch_isend_irecv on NCCL: the calls' own works are dropped, and one stands for all."""
    works, group = runtime.current().interceptor.works, dist.group.WORLD
    works._start_batch(lambda group: None, group)
    parts = [dist.isend(torch.ones(2), 1 - world.rank), dist.irecv(torch.empty(2), 1 - world.rank)]

    def end(group):
        for part in parts:
            part.wait()
        (done := torch.futures.Future()).set_result([])
        return torch._C._distributed_c10d._create_work_from_future(done)

    work = works._end_batch(end, group)
    if waits:
        work.wait()


PROGRAMS = {
    "async": launched_early,
    "functional": lambda w: funcol.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist(),
    "ddp": lambda world: train(None),
    "a future": lambda world: train(allreduce_hook),
    "a batch": batch,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_way_to_wait_is_verified(name):
    def run(world, is_wrong):
        if is_wrong:
            miscount_sums()
        PROGRAMS[name](world)

    run_as_on_nccl(run, False, verify=True)
    with pytest.raises(AssertionError, match=r"other values than|changed a buffer"):
        run_as_on_nccl(run, True, verify=True)


def test_a_batch_that_nobody_waits_for():
    with pytest.raises(harness.Deadlock, match="send"):
        run_as_on_nccl(batch, False)


@pytest.mark.parametrize("length", [1, 3])
def test_a_list_of_the_wrong_length_never_reaches_the_backend(length):
    def call(world):
        many = [torch.ones(1) for _ in range(length)]
        with pytest.raises(ValueError, match=f"all_gather got a list of {length} tensors"):
            dist.all_gather(many, torch.ones(1))
        with pytest.raises(ValueError, match=f"reduce_scatter got a list of {length} tensors"):
            dist.reduce_scatter(torch.ones(1), many)
        dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))

    run_as_on_nccl(call)


def test_members_may_have_different_names_for_a_split_group():
    def reduce(world, is_bound):
        group = dist.new_group([0, 1], group_desc="mesh_dp")
        group._set_group_name(f"hash{world.rank}")
        dist.group.WORLD.bound_device_id = torch.device("cuda:0") if is_bound else None
        dist.all_reduce(torch.ones(1), group=group)

    run_as_on_nccl(reduce, True)
    with pytest.raises(harness.Deadlock):
        run_as_on_nccl(reduce, False)


@pytest.mark.parametrize("hangs_up", [True, False], ids=["by gloo", "by being stopped"])
def test_a_skip_frees_the_peers_in_a_group_with_two_backends(suite, hangs_up):
    source = f"""
        from harness.rank import groups

        @pytest.mark.ranks(2, backend="cpu:gloo,cuda:fake", init=False, timeout=60)
        def test_skips(world):
            import torch.testing._internal.distributed.fake_pg
            dist.init_process_group(world.backend)
            if not {hangs_up}:
                groups.hang_up = lambda: None
            if world.rank == 0:
                pytest.skip("not today")
            try:
                dist.all_reduce(torch.ones(1))
            except RuntimeError:
                open("raised", "w").close()
                raise
    """
    suite(source).assert_outcomes(skipped=1)
    assert os.path.exists("raised") == hangs_up


@pytest.mark.ranks(1, device=["cpu", "cuda"])
def test_the_real_nccl_takes_these_paths_and_gloo_does_not(world):
    tensors = [torch.ones(1, device=world.device)]
    assert nccl.backend_of(dist.group.WORLD, tensors).is_stream_ordered == (
        world.device.type == "cuda"
    )


as_nccl = pytest.mark.ranks(2, device=["simcuda", "cuda"], verify=True)


def reduced_each_way(world, values, op):
    """What all_reduce, its functional form and both reduce-scatters make of two ``values``."""
    dist.all_reduce(everywhere := values.clone(), op, async_op=True).wait()
    dist.reduce_scatter(listed := torch.empty_like(values), [values, values], op)
    halves = torch.empty_like(values[:1])
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(halves, values, op)
    functional = funcol.all_reduce(values, op.name.lower(), dist.group.WORLD).wait()
    assert everywhere.tolist() == listed.tolist() == functional.tolist()
    assert halves.item() == everywhere[world.rank].item()
    return everywhere


@as_nccl
def test_a_sum_of_bools_is_their_or(world):
    flags = torch.tensor([True, False], device=world.device)
    assert reduced_each_way(world, flags, dist.ReduceOp.SUM).view(torch.uint8).tolist() == [1, 0]
    with pytest.raises(TypeError, match="AVG with boolean"):
        dist.all_reduce(flags, dist.ReduceOp.AVG)


@as_nccl
def test_a_mean_of_integers_is_truncated(world):
    values = torch.tensor([3, -3], device=world.device) * (world.rank + 1)
    assert reduced_each_way(world, values, dist.ReduceOp.AVG).tolist() == [4, -4]
    (result,) = dist.all_reduce(values, dist.ReduceOp.AVG, async_op=True).get_future().wait()
    assert (result.device, result.tolist()) == (world.device, [4, -4])


@pytest.mark.ranks(2, device=["simcuda", "cuda"], verify=True, gpu_model="H100")
def test_float8_is_reduced(world):
    if devices.current().is_hardware and torch.cuda.get_device_capability() < (9, 0):
        pytest.xfail("NCCL reduces float8 only from sm_90 on")
    values = torch.tensor([1.125 + world.rank, 320], device=world.device).to(torch.float8_e4m3fn)
    assert reduced_each_way(world, values, dist.ReduceOp.SUM).tolist() == [3, 448]
    assert reduced_each_way(world, values, dist.ReduceOp.MAX).tolist() == [2, 320]


def test_a_wrong_sum_of_float8_is_caught():
    got, wanted = (
        torch.tensor([3.0, 6.0]).to(torch.float8_e4m3fn),
        torch.tensor([3.1, 3.1]).double(),
    )
    assert comparison.wrong_elements(got, wanted, "sum", 2, wanted).tolist() == [False, True]


@as_nccl
def test_reduce_leaves_the_other_ranks_buffers_alone(world):
    x = torch.tensor([1, 2, 3, 4], device=world.device) * 10**world.rank
    (result,) = dist.reduce(x, dst=0, async_op=True).get_future().wait()
    assert x.tolist() == result.tolist() == [[11, 22, 33, 44], [10, 20, 30, 40]][world.rank]
    assert result.device == world.device


# The source of the NCCL backend that is new in torch 2.15 leaves open whether it takes these.
@pytest.mark.ranks(2, device=["simcuda"] + ["cuda"] * (torch.__version__ < "2.15"), verify=True)
def test_the_even_lists_of_reduce_scatter_and_all_gather_may_be_strided(world):
    matrix = torch.arange(4.0, device=world.device).view(2, 2)
    dist.reduce_scatter(own := matrix.new_empty(2), list(matrix.T))
    assert own.tolist() == [[0, 4], [2, 6]][world.rank]
    dist.all_gather(list(matrix.T), own)
    assert matrix.tolist() == [[0, 2], [4, 6]]


def test_the_backend_and_not_the_device_decides_which_rules_hold():
    flags = [torch.ones(1, dtype=torch.bool)]
    call = Call("all_reduce", (0, 1), None, ("bool",), op="sum")
    assert [each.name for each in hazards.find(call, flags, flags, True, backends.GLOO)] == [
        "bool-sum"
    ]
    assert hazards.find(call, flags, flags, True, backends.NCCL) == []
