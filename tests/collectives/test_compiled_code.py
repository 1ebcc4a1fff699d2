"""torch.compile works with the checks on, and never compiles the harness's own code."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import convert_frame

import harness
from harness._util import PACKAGE_ROOT


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def assert_dynamo_left_us_alone():
    files = [code().co_filename for code in convert_frame.input_codes.seen if code()]
    assert files
    assert not [file for file in files if file.startswith(PACKAGE_ROOT)]


@pytest.mark.ranks(2, verify=True)
def test_compiled_ddp_trains_as_one_process(world):
    torch.manual_seed(world.seed)
    # Over a megabyte, so that Dynamo splits the graph between buckets.
    alone = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600)).to(world.device)
    model, batch = copy.deepcopy(alone), torch.randn(4, 4, device=world.device)
    wrapped = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    with world.collectives() as log:
        for forward, x in ((alone, batch), (wrapped, batch.chunk(2)[world.rank])):
            optimizer = torch.optim.SGD(forward.parameters(), lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                forward(x).square().mean().backward()
                optimizer.step()
    harness.assert_matches(model, alone)
    assert log.counts["all_reduce"] >= 3
    assert_dynamo_left_us_alone()


def reduce_async(x):
    y = x * 2
    dist.all_reduce(y, async_op=True).wait()
    return y + 1


def reduce_in_the_graph(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1


def reduce_with_everything_else(x):
    y, other = x * 2, torch.empty_like(x)
    peer = 1 - dist.get_rank()
    sides = [(dist.isend, y), (dist.irecv, other)]
    for work in [call(tensor, peer) for call, tensor in (sides if peer else sides[::-1])]:
        work.wait()
    dist.barrier()
    dist.all_reduce(other, async_op=True).get_future().wait()
    return other + 1


@pytest.mark.ranks(2, verify=True)
@pytest.mark.parametrize(
    "function", [reduce_async, reduce_in_the_graph, reduce_with_everything_else]
)
def test_collectives_in_a_compiled_function(world, function):
    run = compiled(function, fullgraph=function is reduce_in_the_graph)
    with world.collectives() as log:
        for _ in range(2):
            assert run(torch.ones(2, device=world.device)).tolist() == [5, 5]
    assert log.counts["all_reduce"] == 2
    assert_dynamo_left_us_alone()


@pytest.mark.parametrize(
    ("function", "device"), [(reduce_async, "simcuda"), (reduce_in_the_graph, "cpu")]
)
def test_a_mismatch_in_compiled_code_is_caught(function, device):
    def run(world):
        compiled(function)(torch.ones(2 + world.rank, device=world.device))

    with pytest.raises(harness.CollectiveMismatch, match=r"(?s)shape.*test_compiled_code.py:\d+"):
        harness.run(run, device=device)


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_code_that_says_cuda_compiles_into_one_graph(world):
    def function(x):
        scratch = x + torch.ones(2, device="cuda") + x.cpu().to("cuda") + x.cuda()
        with torch.autocast("cuda"):
            total = scratch + torch.is_autocast_enabled("cuda")
        scratch.untyped_storage().resize_(0)
        return total + torch.cuda.current_device()

    x = torch.ones(2, device=world.device)
    assert compiled(function, fullgraph=True)(x).tolist() == [5 + world.rank] * 2
