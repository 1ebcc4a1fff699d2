"""CUDA graphs: a replay equals eager code, and what CUDA refuses or gets wrong is reported."""

import copy
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import harness

one = pytest.mark.ranks(1, device="simcuda")
two = pytest.mark.ranks(2, device="simcuda")


def capture(function, **options):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        result = function()
    return graph, result


def on_a_side_stream(function):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = function()
    torch.cuda.current_stream().wait_stream(side)
    return result


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5, 8), nn.BatchNorm1d(8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout())

    def forward(self, tokens):
        hidden = checkpoint(self.block, self.norm(self.table(tokens)), use_reentrant=False)
        heads = hidden.view(1, 1, -1, 8)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25).sum((0, 1))


def train(model, batches, is_graphed):
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    static, losses = batches[0].clone(), []

    def step():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(static), static)).backward()
        optimizer.step()
        return loss.detach()

    torch.manual_seed(1)
    on_a_side_stream(lambda: [step() for _ in range(2)] and None)
    graph, loss = capture(step) if is_graphed else (None, None)
    for batch in batches:
        static.copy_(batch)
        losses.append((graph.replay() or loss if is_graphed else step()).item())
    return losses, [getattr(each, "_local_tensor", each) for each in model.state_dict().values()]


def sharded(world, model):
    fully_shard(model.block, mesh=world.mesh())
    return fully_shard(model, mesh=world.mesh())


WRAPPERS = {
    "plain": lambda world, model: model,
    "DDP": lambda world, model: on_a_side_stream(lambda: DistributedDataParallel(model)),
    "FSDP2": sharded,
}


@two
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_replayed_training_step_equals_the_eager_one(world, wrapper):
    batches = torch.randint(5, (3, 4), device=world.device)
    torch.manual_seed(0)
    model = Net().to(world.device)
    models = [WRAPPERS[wrapper](world, each) for each in (model, copy.deepcopy(model))]
    graphed, eager = train(models[0], batches, True), train(models[1], batches, False)
    torch.testing.assert_close(graphed, eager, rtol=0, atol=0)
    assert len(set(graphed[0])) == 3


@one
def test_a_capture_runs_nothing_and_freezes_the_hosts_numbers(world):
    x, scale = torch.ones(2, device="cuda"), torch.tensor(3.0)
    graph, y = capture(lambda: x.add_(1) * scale)
    assert x.tolist() == [1, 1]
    assert y.isnan().all()
    scale.fill_(0)
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([3, 3], [9, 9])


@one
def test_pinned_memory_is_used_at_each_replay(world):
    given, taken = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = capture(lambda: taken.copy_(given.cuda(non_blocking=True) + 1, non_blocking=True))
    for number in (1, 2):
        given.fill_(number)
        graph.replay()
        torch.cuda.synchronize()
        assert taken.tolist() == [number + 1] * 2


@one
def test_make_graphed_callables(world):
    layers = [nn.Linear(4, 4).cuda() for _ in range(2)]
    twins, samples = copy.deepcopy(layers), torch.randn(2, 3, 4, device="cuda")
    graphed = torch.cuda.make_graphed_callables(
        tuple(layers), ((samples[0].clone(),), (samples[1].clone().requires_grad_(),))
    )
    for x in samples:
        for first, second in (graphed, twins):
            first.zero_grad()
            second(first(x)).square().sum().backward()
        assert torch.equal(layers[0].weight.grad, twins[0].weight.grad)


@pytest.mark.ranks(2, device="simcuda", verify=True)
def test_collectives_and_messages_communicate_only_at_a_replay(world):
    x, got = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")

    def exchange():
        dist.all_reduce(x, async_op=True).wait()
        sent, peer = x + world.rank, 1 - world.rank
        ops = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, got, peer)]
        dist.batch_isend_irecv(ops)[0].wait()
        return got * 10

    with world.collectives() as log:
        graph, result = capture(exchange)
        assert not log.counts
        graph.replay()
        graph.replay()
    assert log.counts == {"all_reduce": 2, "send": 2, "recv": 2}
    assert result.tolist() == [50 - 10 * world.rank] * 2


@pytest.mark.ranks(2, device="simcuda")
def test_a_premul_sum_keeps_its_factor(world):
    """FSDP2 reduces so when it is given a factor to divide by, as torchtitan does."""
    x = torch.ones(2, device="cuda")
    graph, _ = capture(lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(3.0)))
    graph.replay()
    assert x.tolist() == [6, 6]


def test_a_rank_that_replays_alone_is_a_deadlock():
    def body(world):
        x = torch.ones(1, device="cuda")
        graph, _ = capture(lambda: dist.all_reduce(x))
        for _ in range(1 + world.rank):
            graph.replay()

    with pytest.raises(harness.Deadlock, match="all_reduce"):
        harness.run(body, world_size=2, device="simcuda")


REFUSED = {
    "item": (lambda x: x.sum().item(), "operation not permitted when stream is capturing"),
    "a mask": (lambda x: x[x > 0], "operation not permitted when stream is capturing"),
    "synchronize": (lambda x: torch.cuda.synchronize(), "operation not permitted when stream"),
    "query": (lambda x: torch.cuda.current_stream().query(), "operation not permitted when"),
    "the default stream": (
        lambda x: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
        "make the legacy stream depend",
    ),
}


@one
@pytest.mark.parametrize("name", REFUSED)
def test_what_spoils_a_capture(world, name):
    (action, words), x = REFUSED[name], torch.ones(2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        with pytest.raises(RuntimeError, match=rf"(?s){words}.*test_graphs.py:\d+"):
            action(x)
        with pytest.raises(RuntimeError, match="due to a previous error during capture"):
            graph.capture_end()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    assert x.tolist() == [1, 1]


@one
def test_what_torch_refuses(world):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert torch.cuda.is_current_stream_capturing()
        weight.grad += 1
        with pytest.raises(RuntimeError, match=r"unless the CPU tensor is pinned.*test_graphs.py"):
            torch.ones(2).cuda()
        with pytest.raises(RuntimeError, match="capturable is False"):
            torch.optim.AdamW([weight]).step()
    with pytest.raises(RuntimeError, match="must be captured on a non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


@one
@pytest.mark.parametrize("joins", [False, True])
def test_a_second_stream_must_be_joined(world, joins):
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()

    def fork():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * 2
        if joins:
            torch.cuda.current_stream().wait_stream(side)
        return y

    if joins:
        graph, y = capture(fork)
        graph.replay()
        assert y.tolist() == [2, 2]
    else:
        line = fork.__code__.co_firstlineno + 1
        with pytest.raises(RuntimeError, match=rf"(?s)unjoined work.*test_graphs.py:{line}\."):
            capture(fork)


@one
def test_an_input_that_is_rebound_is_reported(world):
    inputs = [torch.ones(2, device="cuda")]
    graph, y = capture(lambda: inputs[0] * 2)
    inputs[0].copy_(torch.full((2,), 3))
    graph.replay()
    assert y.tolist() == [6, 6]
    inputs[0], line = torch.zeros(2, device="cuda"), sys._getframe().f_lineno - 4
    with pytest.raises(harness.StreamRace, match=rf"(?s)has been freed.*mul uses it at \S+:{line}"):
        graph.replay()


@one
def test_a_race_with_a_replay_is_reported(world):
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    graph, y = capture(lambda: x * 2)
    graph.replay()
    assert on_a_side_stream(y.tolist) == [2, 2]
    graph.replay()
    with torch.cuda.stream(side), pytest.raises(harness.StreamRace, match=r"CUDAGraph\.replay"):
        x.zero_()


@one
@pytest.mark.parametrize("is_shared", [False, True])
def test_graphs_that_share_a_pool_overwrite_each_other(world, is_shared):
    x = torch.ones(2, device="cuda")
    first, _ = capture(lambda: (x + 1) * 2)
    second, y = capture(lambda: x * 3, pool=first.pool() if is_shared else None)
    first.replay()
    second.replay()
    assert y.tolist() == [3, 3]
    first.replay()
    if is_shared:
        with pytest.raises(harness.StreamRace, match="shares its pool has overwritten it"):
            y.tolist()
    else:
        assert y.tolist() == [3, 3]


@pytest.mark.ranks(1, device="simcuda")
@pytest.mark.ranks(1, shapes_only=True)
def test_a_graphs_pool_is_reserved_for_as_long_as_it_lives(world):
    x = torch.ones(2**22, device="cuda")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    graph = capture(lambda: x.copy_(x * 2))[0]
    graph.replay()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before == x.nbytes
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


@one
@pytest.mark.parametrize("use", ["at once", "a clone", "in one marked step", "too late"])
@pytest.mark.parametrize("how", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}], ids=str)
def test_an_output_of_reduce_overhead_lasts_until_the_next_run(world, how, use):
    torch.compiler.reset()
    double, x = torch.compile(lambda x: x * 2, **how), torch.ones(2).cuda()
    if use == "in one marked step":
        torch.compiler.cudagraph_mark_step_begin()
    first = double(x).clone() if use == "a clone" else double(x)
    if use != "at once":
        double(x)
    if use == "too late":
        with pytest.raises(harness.StreamRace, match="overwritten by a subsequent run"):
            first.tolist()
    else:
        assert first.tolist() == [2, 2]


@one
def test_a_step_of_reduce_overhead_lasts_until_its_backward(world):
    torch.compiler.reset()
    model, x = torch.compile(nn.Linear(2, 2).cuda(), mode="reduce-overhead"), torch.ones(2).cuda()
    first = model(x)
    (first + model(x)).sum().backward()
    assert first.isfinite().all()
    model(x)
    with pytest.raises(harness.StreamRace, match="Clone it before that call"):
        first.sum()


@two
def test_pinned_copies_keep_their_order_behind_a_late_peer(world):
    x, staged = torch.ones(2, device="cuda"), torch.zeros(2).pin_memory()

    def round_trip():
        dist.all_reduce(x)
        return staged.copy_(x, non_blocking=True).cuda(non_blocking=True)

    graph, y = capture(round_trip)
    time.sleep(0.3 * world.rank)
    graph.replay()
    assert (staged.cuda(non_blocking=True).tolist(), y.tolist()) == ([2, 2], [2, 2])


@one
@pytest.mark.parametrize("write", ["all", "a part", "in place"])
def test_only_a_full_refill_mends_an_overwritten_result(world, write):
    x = torch.ones(2, device="cuda")
    first, _ = capture(lambda: (x + 1) * 2)
    second, y = capture(lambda: x * 3, pool=first.pool())
    second.replay()
    first.replay()
    if write == "all":
        assert y.zero_().tolist() == [0, 0]
    else:
        with pytest.raises(harness.StreamRace, match="overwritten"):
            (y[0].zero_() if write == "a part" else y.div_(2)), y.tolist()


@one
def test_a_freed_result_is_safe_only_while_its_pool_lives(world):
    x = torch.ones(2, device="cuda")
    first, *results = capture(lambda: x + 1)
    second, y = capture(lambda: results.pop() * 2)
    first.replay()
    second.replay()
    assert y.tolist() == [4, 4]
    del first
    with pytest.raises(harness.StreamRace, match="has been freed"):
        second.replay()
