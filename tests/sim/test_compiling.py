"""torch.compile traces code that says "cuda" into one graph, with the results of eager code."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import harness

pytestmark = pytest.mark.ranks(2, device=["simcuda", "cuda"])


def factories(x):
    made = torch.ones(2, device="cuda") + torch.tensor([1.0, 2.0], device=torch.device("cuda"))
    return x + made + torch.arange(2, device=torch.cuda.current_device()) + x.new_ones(2)


def moves(x):
    return (
        x.cpu().cuda()
        + x.cpu().to("cuda", non_blocking=True)
        + x.cuda(x.device)
        + x.cuda()
        + x.to("cuda")
    )


def questions(x):
    answers = [x.is_cuda, x.cpu().is_cuda, x.device.type == "cuda", torch.cuda.is_available()]
    answers += [torch.cuda.current_device(), torch.cuda.get_device_properties(x.device).major]
    answers += [torch.accelerator.is_available(), torch.accelerator.current_device_index()]
    return [x + answer for answer in answers]


def autocast(x):
    with torch.autocast("cuda", torch.bfloat16):
        product = x[None] @ x[:, None]
        return product, product.exp(), x + torch.is_autocast_enabled("cuda")


def higher_order_op_under_autocast(x):
    with torch.autocast("cuda"):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def device_context(x):
    with torch.cuda.device(x.device.index):
        return x + torch.ones(2, device="cuda")


def streams(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = x * 2
    torch.cuda.current_stream().wait_stream(side)
    y.record_stream(torch.cuda.current_stream())
    return y + 1


def events(x):
    side, done = torch.Stream(), torch.cuda.Event()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        y = x * 2
        done.record()
    done.wait()
    y.record_stream(torch.accelerator.current_stream())
    return y + 1


@pytest.mark.parametrize(
    "function",
    [
        *(factories, moves, questions, autocast, higher_order_op_under_autocast),
        *(device_context, streams, events),
    ],
)
def test_one_graph(world, function):
    if function in (streams, events) and torch.__version__ < "2.12":
        pytest.skip("this torch cannot compile record_stream")
    x = torch.tensor([1.0, 2.0], device=world.device)
    run = torch.compile(function, fullgraph=True)
    run(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = run(x)
    harness.assert_on_device(actual, world.device)
    harness.assert_matches(actual, function(x))


def test_a_graph_follows_the_current_device(world):
    run = torch.compile(lambda x: (x.cuda(), torch.ones(1, device="cuda")), fullgraph=True)
    for index in (0, 1):
        with torch.cuda.device(index):
            assert [each.device.index for each in run(torch.ones(1))] == [index] * 2


def test_dynamos_device_interface(world):
    interface = torch._dynamo.device_interface.get_interface_for_device(world.device)
    assert (interface.current_device(), interface.device_count()) == (
        world.rank,
        torch.cuda.device_count(),
    )
    assert interface.get_device_properties(0).name == torch.cuda.get_device_name(0)
    side = interface.Stream()
    with interface.stream(side):
        assert interface.current_stream() == side == torch.cuda.current_stream()
        assert interface.get_raw_stream(world.rank) == side.cuda_stream
        event = interface.Event()
        event.record()
    interface.synchronize()
    assert event.query()
    with interface.device(0):
        assert torch.cuda.current_device() == 0
    assert interface.exchange_device(world.rank) == world.rank


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.RMSNorm(8), nn.Linear(8, 24, bias=False)

    def forward(self, x):
        scale = torch.full((), 0.5, device="cuda" if x.is_cuda else "cpu")
        query, key, value = self.project(self.norm(x)).unsqueeze(1).chunk(3, dim=-1)
        return x + scale * F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]


def ddp(model):
    return torch.compile(nn.parallel.DistributedDataParallel(model), mode="reduce-overhead")


def fsdp2_around_compiled_blocks(model):
    for block in model:
        block.compile(fullgraph=True)
        fully_shard(block)
    return fully_shard(model)


def compiled_around_fsdp2(model):
    return torch.compile(fully_shard(model))


# Dynamo reads it from each input of a graph, and hides the warning only if it is not an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("wrap", [ddp, fsdp2_around_compiled_blocks, compiled_around_fsdp2])
def test_data_parallel_training_matches_the_cpu(world, wrap):
    torch._dynamo.reset()
    torch.manual_seed(world.seed)
    on_cpu, batch = nn.Sequential(Block(), Block()), torch.randn(4, 5, 8)
    model = copy.deepcopy(on_cpu).cuda()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for forward, x in ((on_cpu, batch), (wrap(model), batch.chunk(2)[world.rank].cuda())):
        optimizer = torch.optim.SGD(forward.parameters(), lr=0.1)
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    harness.assert_matches(model, on_cpu)
    torch._dynamo.reset()


def test_checkpointing_in_a_graph_replays_dropout(world):
    def dropped(x, weight):
        return checkpoint(lambda x: F.dropout(x * weight) * x, x, use_reentrant=False)

    x = torch.ones(64, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        out = torch.compile(dropped, fullgraph=True)(x, torch.ones_like(x))
    out.sum().backward()
    assert 0 < out.count_nonzero() < 64
    harness.assert_matches(x.grad, 2 * out)


def test_attention_with_dropout_and_dynamic_lengths(world):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True)

    run = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for dtype, length in ((torch.float16, 5), (torch.float16, 7), (torch.float32, 5)):
        x = torch.randn(2, 3, length, 8, device="cuda", dtype=dtype, requires_grad=True)
        results = []
        for forward in (attend, run):
            torch.manual_seed(0)
            out = forward(x)
            results.append((out, torch.autograd.grad(out.sum(), x)))
        harness.assert_matches(*results)


def test_a_compiled_optimizer(world):
    torch.manual_seed(world.seed)
    on_cpu = nn.Linear(3, 2)
    model = copy.deepcopy(on_cpu).cuda()
    for each, wrap in ((on_cpu, lambda step: step), (model, torch.compile)):
        step = wrap(torch.optim.Adam(each.parameters(), lr=0.1).step)
        for _ in range(2):
            each.weight.grad, each.bias.grad = each.weight.detach().sin(), each.bias.detach().cos()
            step()
    harness.assert_matches(model, on_cpu)
