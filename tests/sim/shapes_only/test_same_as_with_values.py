"""A job makes the same collectives and allocations without values as with them."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.experimental import _attention, context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import harness
from harness import stand_ins

TOKENS = 128
SLOWER = ("fsdp1", "tensor", "context", "pipeline")
STYLES = ("ddp", "fsdp2", "expert", *(pytest.param(s, marks=pytest.mark.thorough) for s in SLOWER))


class Block(nn.Module):
    def __init__(self, width, norm, has_attention, recomputes):
        super().__init__()
        self.norm, self.has_attention, self.recomputes = norm(width), has_attention, recomputes
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.exchanges = False

    def branch(self, x):
        x = F.gelu(self.up(self.norm(x)))
        if self.has_attention:
            heads = x.unflatten(-1, (-1, 32)).transpose(1, 2)
            x = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            x = x.transpose(1, 2).flatten(2)
        if self.exchanges:
            x = all_to_all_single_autograd(x, None, None, dist.group.WORLD)
        return F.dropout(self.down(x), 0.1)

    def forward(self, x):
        if self.recomputes:
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


def parallelize(world, model, style):
    """Return the model, and a function that runs forward and backward on a batch."""
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif style == "fsdp1":
        model = FullyShardedDataParallel(model, use_orig_params=True)
    elif style == "fsdp2":
        for part in (*model, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    elif style == "pipeline":
        stage = PipelineStage(model, world.rank, world.size, world.device)
        schedule = Schedule1F1B(stage, 2, loss_fn=F.mse_loss)
        return model, lambda x: schedule.step(target=x) if world.rank else schedule.step(x)
    for block in model if style in ("tensor", "expert") else ():
        block.exchanges = style == "expert"
        if style == "tensor":
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, world.mesh(), plan)

    def step(x):
        if style != "context":
            return model(x).float().square().mean().backward()
        _attention.set_rotate_method("allgather")  # another test may have left these ranks another
        sharing = context_parallel(
            world.mesh(), buffers=[x], buffer_seq_dims=[1], no_restore_buffers={x}
        )
        with sharing, sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return model(x).square().mean().backward()

    return model, step


def train(world, style, width, batch, fused, *options):
    torch.manual_seed(0)
    model = nn.Sequential(Block(width, *options), Block(width, *options)).to(world.device)
    torch.cuda.memory._record_memory_history(context=None)
    with world.collectives() as log:
        model, step = parallelize(world, model, style)
        kernels = {"foreach": False} if style == "tensor" else {"fused": fused or None}
        optimizer = torch.optim.AdamW(model.parameters(), **kernels)
        for _ in range(2):
            step(torch.randn(batch, TOKENS, width, device=world.device))
            optimizer.step()
            optimizer.zero_grad()
    trace = torch.cuda.memory._snapshot()["device_traces"][world.rank]
    allocations = [
        (each["size"], each["stream"] > 0) for each in trace if each["action"] == "alloc"
    ]
    dist.barrier()
    return str(log), allocations, any(map(stand_ins.lacks_values, model.parameters()))


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=max(2, settings().max_examples // 20))
@example(width=384, batch=2, fused=False, options=(nn.LayerNorm, True, True))
@given(
    width=st.sampled_from([320, 384, 448]),
    batch=st.sampled_from([2, 4]),
    fused=st.booleans(),
    options=st.tuples(st.sampled_from([nn.LayerNorm, nn.RMSNorm]), st.booleans(), st.booleans()),
)
def test_training(style, width, batch, fused, options):
    arguments = train, style, width, batch, fused, *options
    with_values = harness.run(*arguments, device="simcuda")
    without = harness.run(*arguments, device="simcuda", shapes_only=True)
    for (calls, allocations, lacked), (own_calls, own_allocations, lacks) in zip(
        with_values, without, strict=True
    ):
        assert lacks and not lacked
        assert own_calls == calls
        assert own_allocations == allocations
