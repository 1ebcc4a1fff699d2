"""Each program has a race, which its ``fixed`` twin mends with one change."""

import copy
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.utils.flop_counter
from torch import cuda
from torch.distributed.tensor import DTensor, Shard

import harness

PROGRAMS = []


def races(rule):
    def add(program):
        PROGRAMS.append(pytest.param(program, rule, id=program.__name__))
        return program

    return add


def after_current():
    stream = cuda.Stream()
    stream.wait_stream(cuda.current_stream())
    return stream


def filled_on_a_side_stream():
    tensor = torch.zeros(8, device="cuda")
    with cuda.stream(side := after_current()):
        tensor.add_(1)
    return tensor, side


@races("stream-race")
def read_of_a_new_tensor(fixed):
    tensor, side = torch.ones(8, device="cuda"), cuda.Stream()
    if fixed:
        side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        assert tensor.sum().item() == 8


@races("stream-race")
def write_after_a_read(fixed):
    tensor = torch.ones(8, device="cuda")
    with cuda.stream(side := after_current()):
        tensor.sum()
    if fixed:
        cuda.current_stream().wait_stream(side)
    tensor.zero_()


@races("stream-race")
def first_write_to_empty(fixed):
    tensor = torch.empty(8, device="cuda")
    with cuda.stream(after_current() if fixed else cuda.Stream()):
        tensor.zero_()
    cuda.synchronize()


@races("stream-race")
def event_recorded_too_early(fixed):
    tensor, event = torch.zeros(8, device="cuda"), cuda.Event()
    with cuda.stream(after_current()):
        event.record()
        tensor.add_(1)
        if fixed:
            event.record()
    event.wait()
    tensor.sum()


@races("stream-race")
def event_never_recorded(fixed):
    tensor, side = filled_on_a_side_stream()
    (side.record_event() if fixed else cuda.Event()).synchronize()
    tensor.sum()


@races("stream-race")
def wait_in_the_wrong_direction(fixed):
    tensor, side = filled_on_a_side_stream()
    waiter, other = (cuda.current_stream(), side)[:: 1 if fixed else -1]
    waiter.wait_stream(other)
    tensor.sum()


@races("stream-race")
def torch_stream_without_a_wait(fixed):
    tensor, side = torch.ones(8, device="cuda"), torch.Stream()
    if fixed:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        tensor.sum().item()


@races("stream-race")
def interleaved_views(fixed):
    tensor = torch.zeros(4, 6, device="cuda")
    with cuda.stream(after_current()):
        tensor[:, ::2].fill_(1)
    (tensor[:, 1::2] if fixed else tensor[:, 1::3]).fill_(2)
    cuda.synchronize()


@races("stream-race")
def views_of_another_dtype(fixed):
    tensor = torch.zeros(4, device="cuda")
    with cuda.stream(after_current()):
        tensor[:2].fill_(1)
    tensor.view(torch.uint8)[8 if fixed else 7 :].sum()
    cuda.synchronize()


@races("stream-race")
def rows_chosen_by_index(fixed):
    cache = torch.zeros(6, 2, device="cuda")
    ours, theirs = torch.tensor([[0, 4], [1, 5 if fixed else 4]], device="cuda")
    with cuda.stream(after_current()):
        cache[theirs] = torch.ones(2, 2, device="cuda")
    cache.index_select(0, ours)
    cuda.synchronize()


@races("stream-race")
def out_argument_that_is_resized(fixed):
    source, out = torch.ones(8, device="cuda"), torch.empty(0, device="cuda")
    with cuda.stream(side := after_current()):
        torch.add(source, 1, out=out)
    if fixed:
        side.synchronize()
    out.sum().item()


@races("stream-race")
def running_statistics(fixed):
    norm, batch = torch.nn.BatchNorm1d(2).cuda(), torch.randn(4, 2, device="cuda")
    with cuda.stream(after_current()), torch.no_grad():
        norm.train(not fixed)(batch)
    norm.running_mean.sum()
    cuda.synchronize()


@races("stream-race")
def foreach_op(fixed):
    tensor, side = filled_on_a_side_stream()
    if fixed:
        cuda.current_stream().wait_stream(side)
    torch._foreach_mul_([torch.ones(1, device="cuda"), tensor], 2)


@races("stream-race")
def item_waits_only_for_its_own_stream(fixed):
    tensor, side = filled_on_a_side_stream()
    with cuda.stream(side if fixed else None):
        torch.ones(1, device="cuda").item()
    tensor.sum()


@races("stream-race")
def synchronizing_another_device(fixed):
    tensor, _ = filled_on_a_side_stream()
    cuda.synchronize(cuda.current_device() if fixed else 1 - cuda.current_device())
    tensor.sum()


@races("stream-race")
def copy_between_devices(fixed):
    other = 1 - cuda.current_device()
    moved, side = torch.ones(8, device="cuda").to(other), cuda.Stream(other)
    with cuda.stream(cuda.current_stream(other) if fixed else side):
        moved.sum().item()


@races("host-race")
def result_read_early(fixed):
    """vllm-ascend 3005."""
    sizes = torch.arange(4, device="cuda").to("cpu", non_blocking=True)
    if fixed:
        cuda.current_stream().synchronize()
    assert sizes.tolist() == [0, 1, 2, 3]


@races("host-race")
def result_read_through_an_earlier_view(fixed):
    staging = torch.zeros(8, pin_memory=True)
    part = staging[4:] if fixed else staging[3:]
    staging[:4].copy_(torch.ones(4, device="cuda"), non_blocking=True)
    part.sum()


@races("host-race")
def result_given_to_numpy(fixed):
    result, event = torch.ones(4, device="cuda").to("cpu", non_blocking=True), cuda.Event()
    event.record()
    if fixed:
        while not event.query():
            pass
    result.numpy().sum()


@races("host-race")
def stream_wait_is_no_host_wait(fixed):
    with cuda.stream(side := cuda.Stream()):
        result = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    cuda.current_stream().wait_stream(side)
    if fixed:
        torch.ones(1, device="cuda").item()
    result[0].item()


@races("host-race")
def source_refilled_early(fixed):
    batch = torch.ones(8) if fixed else torch.ones(8).pin_memory()
    batch.to("cuda", non_blocking=True)
    batch.fill_(2)


@races("host-race")
def source_of_another_dtype_refilled_early(fixed):
    batch = torch.ones(8, pin_memory=True)
    batch.to("cuda", torch.bfloat16, non_blocking=not fixed)
    batch.fill_(2)


@races("host-race")
def source_refilled_through_an_earlier_array(fixed):
    staging = torch.zeros(8, pin_memory=True)
    array = staging.numpy()
    for step in range(3):
        array[:4] = step
        staging[:4].cuda(non_blocking=True)
        array[4:] = step  # which no copy reads
        if fixed:
            cuda.current_stream().synchronize()


@races("host-race")
def source_refilled_through_a_later_array(fixed):
    staging = torch.zeros(8, pin_memory=True)
    batch = staging.cuda(non_blocking=True)
    if fixed:  # by the same stream, so in order
        staging.numpy()
        staging.copy_(batch + 1, non_blocking=True)
    else:
        staging.numpy()[0] = 1
    assert batch.sum().item() == 0


@races("host-race")
def result_read_in_a_dtensor(fixed):
    """As FSDP2's optimizer reads an offloaded gradient."""
    mesh = torch.distributed.DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    local = torch.ones(4, device="cuda").to("cpu", non_blocking=not fixed)
    DTensor.from_local(local, mesh, [Shard(0)]).mul(2)


@races("host-race")
def result_read_under_a_dispatch_mode(fixed):
    result = torch.ones(4, device="cuda").to("cpu", non_blocking=not fixed)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        result.sum()


@races("host-race")
def result_copied_deeply(fixed):
    copy.deepcopy(torch.ones(4, device="cuda").to("cpu", non_blocking=not fixed))


@races("stream-race")
def pickled(fixed):
    tensor, side = filled_on_a_side_stream()
    with cuda.stream(side if fixed else None):
        assert pickle.loads(pickle.dumps(tensor)).sum().item() == 8


@races("stream-race")
def compiled_code_that_changes_streams(fixed):
    if torch.__version__ < "2.12":
        pytest.skip("this torch's backward graph races by itself, on a value that it recomputes")
    side = cuda.Stream()

    @torch.compile(fullgraph=True)
    def branches(x):
        start, end = torch.Event(), torch.Event()
        start.record()
        with cuda.stream(side):
            start.wait()
            doubled = x.sin() * 2
            end.record()
        if fixed:
            end.wait()
        return (doubled * x.cos()).sum()

    weight = torch.zeros(4, device="cuda", requires_grad=True)
    for _ in range(2):
        branches(weight).backward()
    assert weight.grad.tolist() == [4] * 4


@races("stream-race")
def pinned_memory_between_two_streams(fixed):
    staging = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    with cuda.stream(after_current() if fixed else cuda.Stream()):
        staging.cuda(non_blocking=True)


@races("early-free")
def input_dropped(fixed):
    tensor = torch.ones(8, device="cuda")
    with cuda.stream(side := after_current()):
        tensor.sum()
    if fixed:
        tensor.record_stream(side)
    del tensor
    torch.ones(1, device="cuda")


@races("early-free")
def input_dropped_before_the_wait_back(fixed):
    tensor, side = filled_on_a_side_stream()
    if fixed:
        cuda.current_stream().wait_stream(side)
    del tensor
    torch.ones(1, device="cuda")


@races("early-free")
def storage_resized_during_offload(fixed):
    """torchrec 4231."""
    tensor, staging = torch.ones(8, device="cuda"), torch.empty(8, pin_memory=True)
    with cuda.stream(side := after_current()):
        staging.copy_(tensor, non_blocking=True)
    if fixed:
        tensor.record_stream(side)
    tensor.untyped_storage().resize_(0)
    torch.ones(1, device="cuda")


@races("early-free")
def storage_resized_before_a_synchronize(fixed):
    with cuda.stream(side := cuda.Stream()):
        tensor = torch.ones(8, device="cuda")
    cuda.current_stream().wait_stream(side)
    tensor.sum()
    tensor.untyped_storage().resize_(0)
    if fixed:
        cuda.synchronize()
    with cuda.stream(side):
        tensor.untyped_storage().resize_(32)
        tensor.zero_()


@races("early-free")
def fork_and_join(fixed):
    side = after_current()
    for _ in range(2):
        if fixed:
            side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            branch = torch.ones(8, device="cuda")
        cuda.current_stream().wait_stream(side)
        branch.sum()
        del branch


@races("early-free")
def empty_tensor_filled_before_the_wait(fixed):
    tensor, side = filled_on_a_side_stream()
    del tensor
    new = torch.empty(8, device="cuda")
    if fixed:
        cuda.current_stream().wait_stream(side)
    new.zero_()


@races("stream-race")
def record_stream_orders_nothing(fixed):
    tensor, side = filled_on_a_side_stream()
    tensor.record_stream(side)
    if fixed:
        while not side.query():
            pass
    tensor.sum()


@races("early-free")
def prefetcher_whose_batch_is_saved_for_backward(fixed):
    weight, side = torch.ones(4, device="cuda", requires_grad=True), cuda.Stream()

    def fetch():
        with cuda.stream(side):
            batch = torch.ones(4, device="cuda")
        cuda.current_stream().wait_stream(side)
        if fixed:
            batch.record_stream(cuda.current_stream())
        return batch

    for _ in range(2):
        (weight * fetch()).sum().backward()


@races("stream-race")
def gradient_read_on_a_third_stream(fixed):
    weight = torch.ones(4, device="cuda", requires_grad=True)
    with cuda.stream(side := after_current()):
        loss = (weight * 2).sum()
    cuda.current_stream().wait_stream(side)
    third = after_current()
    loss.backward()
    with cuda.stream(None if fixed else third):
        assert weight.grad.sum().item() == 8


@races("stream-race")
def backward_on_a_side_stream(fixed):
    weight = torch.ones(4, device="cuda", requires_grad=True)
    with cuda.stream(side := after_current()):
        (weight * 2).sum().backward()
    if fixed:
        cuda.current_stream().wait_stream(side)
    weight.grad.sum().item()


@races("stream-race")
def hook_runs_on_its_forward_stream(fixed):
    weight, total = torch.ones(4, device="cuda", requires_grad=True), torch.zeros(4, device="cuda")
    with cuda.stream(side := after_current()):
        hidden = weight * 2
    cuda.current_stream().wait_stream(side)
    hidden.register_hook(lambda gradient: total.add_(gradient) * 1)
    loss = hidden.sum()
    with cuda.stream(other := after_current()):
        total.add_(1)
    if fixed:
        side.wait_stream(other)
    loss.backward()
    cuda.synchronize()


@races("stream-race")
def thread_that_has_not_heard_of_the_wait(fixed):
    (tensor, side), inbox = filled_on_a_side_stream(), queue.Queue()

    def read():
        for _ in range(1 + fixed):
            inbox.get()
        tensor.sum().item()

    inbox.put("before the wait")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        side.synchronize()
        inbox.put("after it")
        reading.result()


@races("stream-race")
def mask_that_selects_what_another_stream_writes(fixed):
    tensor, mask = torch.zeros(4, device="cuda"), torch.arange(4, device="cuda") >= 1 + fixed
    with cuda.stream(after_current()):
        tensor[:2].add_(1)
    tensor.masked_select(mask)
    cuda.synchronize()


def written_through_an_alias(make_alias, fixed):
    tensor = torch.zeros(8, device="cuda")
    alias = make_alias(tensor[4:])
    with cuda.stream(after_current()):
        alias.add_(1)
    tensor[: 4 if fixed else 5].sum()
    cuda.synchronize()
    assert tensor.tolist() == [0] * 4 + [1] * 4


@races("stream-race")
def alias_from_dlpack(fixed):
    written_through_an_alias(torch.from_dlpack, fixed)


@races("stream-race")
def alias_from_a_dlpack_capsule(fixed):
    written_through_an_alias(lambda x: torch.from_dlpack(torch.to_dlpack(x)), fixed)


@races("stream-race")
def sent_to_another_process(fixed):
    tensor, side = filled_on_a_side_stream()
    if fixed:
        cuda.current_stream().wait_stream(side)
    ForkingPickler.dumps(tensor)


def slice_of_long_ago(shape, pick, fixed):
    """So long ago that the access is no longer in the list of recent ones."""
    buffer, side = torch.zeros(shape, device="cuda"), after_current()
    for step in range(0, 400, 2):
        pick(buffer, step).add_(1)
        with cuda.stream(side):
            pick(buffer, step + 1).add_(1)
    pick(buffer, 6 if fixed else 7).view(torch.int32).sum()
    cuda.synchronize()


@races("stream-race")
def row_of_long_ago(fixed):
    slice_of_long_ago((400, 3), lambda buffer, at: buffer[at], fixed)


@races("stream-race")
def column_of_long_ago(fixed):
    slice_of_long_ago((3, 400), lambda buffer, at: buffer[:, at], fixed)


@pytest.mark.parametrize(("program", "rule"), PROGRAMS)
@pytest.mark.ranks(2, device="simcuda")
def test_the_race_is_caught_and_its_twin_passes(world, program, rule):
    program(True)
    cuda.synchronize()
    torch.ones(1, device="cuda")  # so that the stream is busy
    with pytest.raises(harness.StreamRace, match=rf"allow_hazards=\['{rule}'\]"):
        program(False)


HOST_WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "repr": repr,
    "nonzero": torch.nonzero,
    "unique": torch.unique,
    "equal": lambda x: torch.equal(x, x),
    "mask": lambda x: x[x > 0],
    "put under a mask": lambda x: x.clone().__setitem__(x > 0, x),
    "index from the host": lambda x: x[torch.tensor([0])],
    "fill with a tensor": lambda x: x.masked_fill(x > 0, x[0]),
    "to_sparse": lambda x: x.to_sparse(),
    "pickle": pickle.dumps,
    "repeat": lambda x: x.repeat_interleave(x.long()),
    "upload": lambda x: torch.tensor([1.0], device=x.device),
    "download to pageable memory": lambda x: torch.empty(8).copy_(x, non_blocking=True),
}
NO_HOST_WAITS = {
    "sum": torch.sum,
    "index": lambda x: x[x.long()],
    "fill under a mask": lambda x: x.clone().__setitem__(x > 0, 1.0),
    "fill with a number": lambda x: x.masked_fill(x > 0, 1.0),
    "repeat with a size": lambda x: x.repeat_interleave(x.long(), output_size=8),
    "non_blocking upload": lambda x: torch.ones(1).to(x.device, non_blocking=True),
    "non_blocking download": lambda x: x.to("cpu", non_blocking=True),
    "empty copy": lambda x: x[:0].cpu(),
    "copy to another device": lambda x: x.to(1 - x.device.index),
}


@pytest.mark.ranks(2, device="simcuda")
def test_which_calls_make_the_host_wait(world):
    def orders_another_stream(call):
        tensor, side = filled_on_a_side_stream()
        with cuda.stream(side):
            call(tensor)
        try:
            tensor.sum()
        except harness.StreamRace as race:
            with pytest.raises(harness.StreamRace):
                raise race
            return False
        finally:
            cuda.synchronize()
        return True

    calls = HOST_WAITS | NO_HOST_WAITS
    assert {name for name, call in calls.items() if orders_another_stream(call)} == set(HOST_WAITS)


@pytest.mark.ranks(1, device="simcuda")
def test_a_wait_is_known_to_the_threads_that_hear_of_it(world):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # a new worker, and then an idle one
            tensor, side = filled_on_a_side_stream()
            side.synchronize()
            assert pool.submit(lambda tensor=tensor: tensor.sum().item()).result() == 8
            tensor, side = filled_on_a_side_stream()
            pool.submit(side.synchronize).result()
            assert tensor.sum().item() == 8
    tensor, side = filled_on_a_side_stream()
    thread = threading.Thread(target=side.synchronize)
    thread.start()
    thread.join()
    assert tensor.sum().item() == 8


@pytest.mark.ranks(1, device="simcuda")
def test_branches_on_their_own_streams_train_with_the_engines_waits_alone(world):
    layers = [torch.nn.Linear(4, 4).cuda() for _ in range(3)]
    optimizer = torch.optim.SGD(torch.nn.ModuleList(layers).parameters(), lr=0.1)
    sides, seen = [cuda.Stream(), cuda.Stream()], []
    for _ in range(3):
        trunk, branches = layers[0](torch.ones(2, 4, device="cuda")), []
        for layer, side in zip(layers[1:], sides, strict=True):
            side.wait_stream(cuda.current_stream())
            with cuda.stream(side):
                branches.append(layer(trunk).relu())
            branches[-1].register_hook(lambda _: seen.append(cuda.current_stream()))
        for branch, side in zip(branches, sides, strict=True):
            cuda.current_stream().wait_stream(side)
            branch.record_stream(cuda.current_stream())
        sum(branches).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert seen == sides[::-1] * 3
    assert cuda.current_stream() == cuda.default_stream()


@pytest.mark.ranks(1, device="simcuda")
def test_a_second_derivative_needs_no_more_waits(world):
    left, right = (torch.nn.Sequential(*[torch.nn.Linear(4, 4), torch.nn.ReLU()] * 2) for _ in "lr")
    left, right, side = left.cuda(), right.cuda(), cuda.Stream()
    for _ in range(3):
        x = torch.ones(2, 4, device="cuda", requires_grad=True)
        shared = x.sin()
        side.wait_stream(cuda.current_stream())
        shared.record_stream(side)
        with cuda.stream(side):
            branch = left(shared)
        cuda.current_stream().wait_stream(side)
        branch.record_stream(cuda.current_stream())
        loss = (branch * right(shared)).sum()
        (loss + torch.autograd.grad(loss, x, create_graph=True)[0].sum()).backward()
        assert x.grad.isfinite().all()


@pytest.mark.ranks(1, device="simcuda", fresh=True)
def test_a_pinned_argument_does_not_change_a_custom_ops_kernel(world):
    for name in ("before_any_pinning", "after_it"):

        @torch.library.custom_op(f"pinned::{name}", mutates_args=())
        def op(x: torch.Tensor, on_host: torch.Tensor) -> torch.Tensor:
            return x + 1

        op.register_kernel("cuda", lambda x, on_host: x + 2)
        pinned = torch.ones(1, pin_memory=True)
        assert [op(torch.zeros(1, device=at), pinned).item() for at in ("cpu", "cuda")] == [1, 2]


@pytest.mark.ranks(1, device="simcuda")
def test_a_pinned_tensor_is_an_ordinary_one(world):
    plain = torch.arange(6.0).reshape(2, 3) + 1
    for use in (
        lambda x: (x + 1) * 2 // 3 % 2,
        lambda x: torch.xlogy(2, x) + 2**x + torch.where(x > 2, x, 0.5),
        lambda x: x.new_tensor([1.0]) + x.new(2, 3).fill_(1) + x.new_zeros(1),
        lambda x: x[[1, 0]].t().contiguous().double(),
        lambda x: torch.autograd.grad((p := torch.nn.Parameter(x)).square().sum(), p)[0],
        lambda x: torch.cat(x.chunk(2)).to(x.dtype),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: copy.deepcopy(x),
        lambda x: pickle.loads(pickle.dumps(x)),
    ):
        torch.testing.assert_close(use(plain.pin_memory()), use(plain))
    with torch.utils.flop_counter.FlopCounterMode(display=False):  # a dispatch mode
        assert (plain.pin_memory() + 1).equal(plain + 1)
    assert repr(plain.pin_memory()) == repr(plain)
    assert plain.pin_memory().type() == "torch.FloatTensor"
    assert plain.pin_memory()[0].is_pinned()
    assert not (plain.pin_memory() + 1).is_pinned()
