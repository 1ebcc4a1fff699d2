"""verify=True recomputes every collective from the ranks' real inputs."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed import ReduceOp

import harness
from harness.collectives.in_rank import tensor_copies

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def values(world, *shape):
    return torch.randn(shape, device=world.device)


def each(world, *shape):
    return [values(world, *shape) for _ in range(world.size)]


def ring(world):
    ahead, behind = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sides = [(dist.isend, ahead), (dist.irecv, behind)]
    for work in dist.batch_isend_irecv([dist.P2POp(op, values(world, 2), r) for op, r in sides]):
        work.wait()


def uneven_all_to_all(world):
    sent = list(range(world.size))
    output = values(world, world.rank * world.size, 2)
    dist.all_to_all_single(output, values(world, sum(sent), 2), [world.rank] * world.size, sent)


def several_awaited_at_once(world):
    ops, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
    outputs = ops.reduce_scatter_tensor_coalesced(each(world, 6), "sum", world.size, group)
    if hasattr(ops, "wait_tensors"):  # from torch 2.15
        return ops.wait_tensors(outputs)
    return [*map(ops.wait_tensor, outputs)]


def in_a_subgroup(world):
    group = dist.new_group([1, 2])
    if world.rank:
        dist.broadcast(values(world, 2), 2, group)


def ddp_backward(world):
    model = nn.Linear(2, 2, bias=False, device=world.device)
    model = nn.parallel.DistributedDataParallel(
        model, init_sync=False, gradient_as_bucket_view=True
    )
    model(values(world, 2)).sum().backward()
    model.zero_grad(set_to_none=False)


PROGRAMS = {
    "all_reduce": lambda w: dist.all_reduce(values(w, 3)),
    "bfloat16 avg": lambda w: dist.all_reduce(values(w, 50).bfloat16(), ReduceOp.AVG),
    "product": lambda w: dist.all_reduce(values(w, 3), ReduceOp.PRODUCT),
    "integer max": lambda w: dist.all_reduce(values(w, 3).long(), ReduceOp.MAX),
    "reduce": lambda w: dist.reduce(values(w, 3), 1),
    "broadcast": in_a_subgroup,
    "all_gather": lambda w: dist.all_gather(each(w, 2), values(w, 2)),
    "all_gather_into_tensor": lambda w: dist.all_gather_into_tensor(values(w, 6), values(w, 2)),
    "gather": lambda w: dist.gather(values(w, 2), each(w, 2) if w.rank == 1 else None, 1),
    "scatter": lambda w: dist.scatter(values(w, 2), each(w, 2) if w.rank == 1 else None, 1),
    "reduce_scatter": lambda w: dist.reduce_scatter(values(w, 2), each(w, 2)),
    "reduce_scatter_tensor": lambda w: dist.reduce_scatter_tensor(values(w, 2), values(w, 6)),
    "all_to_all_single": uneven_all_to_all,
    "send and recv": ring,
    "coalesced": lambda w: funcol.all_gather_into_tensor_coalesced(each(w, 2), w.mesh())[2].sum(),
    "functional": lambda w: funcol.reduce_scatter_tensor(values(w, 6), "sum", 0, w.mesh()).sum(),
    "awaited at once": several_awaited_at_once,
    "from C++": ddp_backward,
}


def corrupt_what_is_sent(world):
    """A backend that is wrong by one part in ten, below the harness, on the last rank."""
    from harness.collectives.in_rank import arguments

    def launch(name, redispatch, keys, *args):
        reader = arguments.Reader(name, ops[name])
        inputs, outputs = reader.tensors(args)
        if inputs is not outputs and reader.name != "recv":  # leave the caller's input alone
            args = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda t: t * 1.1 if any(t is i for i in inputs) else t, args
            )
        elif inputs:
            inputs[0].copy_(inputs[0] * 1.1 if inputs[0].is_floating_point() else inputs[0] + 9)
        return redispatch(keys, *args)

    # As the launcher. A CPU kernel's call_boxed would hold the GIL, which gloo's threads need.
    if world.rank == world.size - 1:
        ops, interceptor = arguments.communicating_ops(), world._runtime.interceptor
        interceptor._launcher = launch
        interceptor._set_kernels(False)
        interceptor._set_kernels(True)


@pytest.mark.ranks(3, verify=True)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_right_backend_passes(world, name):
    with world.collectives() as log:
        PROGRAMS[name](world)
    assert len(log) or (name, world.rank) == ("broadcast", 0)


@pytest.mark.filterwarnings("ignore:.*Warning only once")
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "scatter"])
def test_a_wrong_backend_is_caught(name):
    def run(world):
        corrupt_what_is_sent(world)
        PROGRAMS[name](world)
        dist.barrier()

    with pytest.raises(AssertionError, match=r"(?s)other values than harness.reference.*py:\d+"):
        harness.run(run, world_size=3, verify=True, fresh=True)


def test_a_strided_scatter_that_was_allowed_is_caught_by_its_values():
    def scatter_columns(world):
        columns = list(torch.arange(4.0).view(2, 2).T)
        dist.scatter(torch.empty(2), None if world.rank else columns)

    with pytest.raises(AssertionError, match=r"element 1 is 1.0, expected 2.0"):
        harness.run(scatter_columns, verify=True, allow_hazards="strided")


@pytest.mark.parametrize("has_ended", [False, True], ids=["at once", "after it has ended"])
@pytest.mark.parametrize("buffer", ["in place", "input"])
def test_a_buffer_changed_in_flight_is_caught(buffer, has_ended):
    def tamper(world, is_too_early):
        x = torch.ones(2)
        if buffer == "input":
            outputs = [torch.zeros(2), torch.zeros(2)]
            work = dist.all_gather(outputs, x, async_op=True)
        else:
            outputs, work = [x], dist.all_reduce(x, async_op=True)
        while has_ended and sum(outputs).tolist() != [2, 2]:  # asking the work counts as a wait
            time.sleep(0.001)
        if not is_too_early:
            work.wait()
        x += world.rank
        work.wait()

    harness.run(tamper, False, verify=True)
    with pytest.raises(AssertionError, match="in flight"):
        harness.run(tamper, True, verify=True)


@pytest.mark.parametrize("device", ["cpu", "simcuda"])
@pytest.mark.parametrize("name", ["all_gather", "broadcast", "recv"])
def test_a_write_that_the_collective_overwrites_is_caught(name, device):
    def start(world, x):
        if name == "all_gather":
            return dist.all_gather([x, torch.empty_like(x)], torch.ones_like(x), async_op=True)
        if name == "broadcast":
            return dist.broadcast(x, 0, async_op=True)
        return dist.irecv(x, 0) if world.rank else dist.isend(x, 1)

    def tamper(world, is_too_early):
        x = torch.ones(2, device=world.device)
        if world.rank:
            work = start(world, x)
            if is_too_early:
                x[0] = 7
        world.gather(None)  # so the result comes after that write, and no value shows it
        if not world.rank:
            work = start(world, x)
        work.wait()
        return x.tolist()

    assert harness.run(tamper, False, verify=True, device=device) == [[1, 1]] * 2
    with pytest.raises(AssertionError, match=r"rank 1 changed a buffer .* in flight"):
        # On simcuda the race checker would otherwise speak first.
        harness.run(tamper, True, verify=True, device=device, allow_hazards="missing-wait")


@pytest.mark.parametrize("verify", [None, True])
def test_autograd_still_sees_what_a_collective_overwrites(verify):
    def overwrite_a_saved_tensor(world):
        saved, weight = torch.ones(2), torch.ones(2, requires_grad=True)
        product = (weight * saved).sum()
        dist.all_gather([saved, torch.empty(2)], torch.zeros(2))
        product.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        harness.run(overwrite_a_saved_tensor, verify=verify)


@pytest.mark.ranks(2, verify=True)
def test_a_ranks_own_chunk_may_be_the_other_buffer(world):
    flat = torch.arange(4.0, device=world.device)
    dist.reduce_scatter_tensor(flat.chunk(2)[world.rank], flat)
    dist.all_gather_into_tensor(flat, flat.chunk(2)[world.rank])
    assert flat.tolist() == [0, 2, 4, 6]


@pytest.mark.ranks(2, verify=True)
def test_other_parts_of_a_tensor_may_change_meanwhile(world):
    halves = torch.ones(2, 4, device=world.device)
    work = dist.all_reduce(halves[0], async_op=True)
    halves[1] += 1
    work.wait()
    assert halves.unique().tolist() == [2]


@pytest.mark.ranks(3, verify=True)
def test_overflow_nan_and_empty_tensors_are_no_alarm(world):
    extremes = [6e4 * (-1) ** world.rank, torch.inf * (-1) ** world.rank, torch.nan, 1e-7, 6e4]
    x = torch.tensor(extremes, dtype=torch.half, device=world.device)
    dist.all_reduce(x)
    dist.broadcast(x, 0)
    dist.all_reduce(x[:0])
    dist.broadcast(x[:0], 0)
    assert x[2].isnan()


def test_the_option_applies_to_tests_that_do_not_choose(suite):
    source = """
        def tamper():
            x = torch.ones(1)
            work = dist.all_reduce(x, async_op=True)
            while x.item() == 1: time.sleep(0.001)
            x += 1
            work.wait()
        @pytest.mark.ranks(2)
        def test_default(): tamper()
        @pytest.mark.ranks(2, verify=False)
        def test_opted_out(): tamper()
    """
    suite(source).assert_outcomes(passed=2)
    suite(None, "--harness-verify").assert_outcomes(passed=1, failed=1)


def test_a_wait_outlasts_the_comparison_in_gloos_thread(monkeypatch):
    comparing, written, told = threading.Event(), threading.Event(), []
    is_unchanged = tensor_copies._is_unchanged

    def slow_in_the_thread(*tensors):
        if threading.current_thread() is thread:
            comparing.set()
            written.wait(1)  # which only a release that returns too early cuts short
        return is_unchanged(*tensors)

    monkeypatch.setattr(tensor_copies, "_is_unchanged", slow_in_the_thread)
    x = torch.ones(2)
    copies = tensor_copies.TensorCopies((0, 0), None, [x], [torch.ones(1)], told.append)
    (thread := threading.Thread(target=copies.finish)).start()
    assert comparing.wait(60)
    copies.release()
    x.add_(1)
    written.set()
    thread.join()
    assert [type(each).__name__ for each in told] == ["CallTensors"]


def premultiplied(world):
    for factor in (0.3 + world.rank, values(world, 1).half()):
        x, op = values(world, 6).half(), dist._make_nccl_premul_sum(factor)
        dist.reduce_scatter_tensor(values(world, 3).half(), x, op)
        dist.all_reduce(x, op, async_op=True).wait()


def test_a_premultiplied_sum_is_recomputed():
    def with_a_backend_that_is_wrong(world):
        interceptor = world._runtime.interceptor
        right = interceptor._launcher

        def launch(name, redispatch, keys, *args):
            if name == "allreduce_":
                args[0][0].mul_(1.1)
            return right(name, redispatch, keys, *args)

        interceptor._set_kernels(False)
        interceptor._launcher = launch
        interceptor._set_kernels(True)
        premultiplied(world)

    harness.run(premultiplied, device="simcuda", verify=True)
    with pytest.raises(AssertionError, match="all_reduce gave ranks 0-1 other values"):
        harness.run(with_a_backend_that_is_wrong, device="simcuda", verify=True, fresh=True)


@pytest.mark.filterwarnings("error")  # as the warning that it was not recomputed
def test_a_factor_is_seen_in_a_call_on_the_group_too():
    def on_the_group(world):
        options = dist.AllreduceOptions()
        options.reduceOp = dist._make_nccl_premul_sum(2.0)
        dist.group.WORLD.allreduce([values(world, 2)], options).wait()

    harness.run(on_the_group, device="simcuda", verify=True)
