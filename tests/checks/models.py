"""Small models, and the ways to parallelize them that the parity tests share."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.tensor import Replicate, Shard, parallel


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5))


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Attention(nn.Module):
    """The key's bias has a gradient of zero in theory, so Adam magnifies pure rounding noise."""

    def __init__(self, width=8):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return x + (self.query(x) @ self.key(x).mT).softmax(-1) @ self.value(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention, self.block = nn.Embedding(11, 8), Attention(), Block()
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.full((8,), 0.3))

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.block(self.attention(x * self.scale.to(x.dtype))))


def rows():
    return torch.randn(12, 6)


def tokens():
    return torch.randint(11, (12, 4))


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def ddp(model, world):
    return nn.parallel.DistributedDataParallel(model.to(world.device))


def fsdp1(model, world, **options):
    return fsdp.FullyShardedDataParallel(model, device_id=world.device, **options)


def fsdp2(model, world, mesh=None, **options):
    mesh = world.mesh() if mesh is None else mesh
    for module in (*(m for m in model.children() if isinstance(m, Block | Attention)), model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def hsdp(model, world):
    return fsdp2(model, world, world.mesh(2, -1, names=("replicate", "shard")))


def tensor_parallel(model, world, mesh=None):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = world.mesh() if mesh is None else mesh
    return parallel.parallelize_module(model.to(world.device), mesh, plan)


def sequence_parallel(block, world):
    plan = {
        "norm": parallel.SequenceParallel(),
        "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "down": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    parallel.parallelize_module(block.to(world.device), world.mesh(), plan)
    ends = parallel.PrepareModuleInputOutput(
        input_layouts=Replicate(),
        desired_input_layouts=Shard(1),
        use_local_input=True,
        output_layouts=Shard(1),
        desired_output_layouts=Replicate(),
    )
    return parallel.parallelize_module(block, world.mesh(), ends)


def grid(world):
    return world.mesh(-1, 2, names=("dp", "tp"))


def fsdp2_with_tensor_parallel(model, world):
    return fsdp2(tensor_parallel(model, world, grid(world)["tp"]), world, grid(world)["dp"])


def split_over_dp(batch, world):
    mesh = grid(world)["dp"]
    return batch.chunk(mesh.size())[mesh.get_local_rank()]


def plain_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def pipeline_stage(model, world):
    """Each rank keeps its layers under their old names."""
    for index in range(len(model)):
        if index * world.size // len(model) != world.rank:
            model[index] = nn.Identity()
    stage = pipelining.PipelineStage(model.to(world.device), world.rank, world.size, world.device)
    model.schedule = pipelining.ScheduleGPipe(stage, 2, lambda out, _: out.square().mean())
    return model


def pipeline_step(model, optimizer, batch):
    optimizer.zero_grad()
    losses = []
    inputs = [batch] if dist.get_rank() == 0 else []
    output = model.schedule.step(*inputs, target=batch, losses=losses)
    optimizer.step()
    return (torch.stack(losses).mean(), output) if losses else None


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format))
        return total


class _SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient


def deep_mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5))


class HandSharded(nn.Module):
    """``deep_mlp`` with a column-parallel and a row-parallel layer, as Megatron writes them."""

    def __init__(self, model, world, bug=None):
        super().__init__()
        self.bug, self.first = bug, model[0]
        own = 0 if bug == "every rank takes shard 0" else world.rank

        def shard(weight, dim):
            return nn.Parameter(weight.detach().chunk(world.size, dim)[own].clone())

        self.up, self.up_bias = shard(model[1].weight, 0), shard(model[1].bias, 0)
        self.down, self.down_bias = shard(model[3].weight, 1), model[3].bias
        self.to(world.device)

    def forward(self, x):
        x = self.first(x)
        if self.bug != "input gradient not summed":
            x = _SumInBackward.apply(x)
        partial = nn.functional.linear(x, self.up, self.up_bias).tanh() @ self.down.T
        if self.bug == "bias added on every rank":
            return _SumInForward.apply(partial + self.down_bias)
        total = _SumInForward.apply(partial)
        if self.bug == "gradient summed twice":
            total = _SumInBackward.apply(total)
        return total + self.down_bias

    def full_state(self):
        def whole(shard, dim):
            shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
            dist.all_gather(shards, shard)
            return torch.cat(shards, dim)

        return {
            "0.weight": self.first.weight,
            "0.bias": self.first.bias,
            "1.weight": whole(self.up, 0),
            "1.bias": whole(self.up_bias, 0),
            "3.weight": whole(self.down, 1),
            "3.bias": self.down_bias,
        }
