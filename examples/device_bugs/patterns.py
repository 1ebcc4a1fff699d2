"""Device bugs that people really met, each as a buggy and a fixed version.

Every function takes ``world`` and ``fixed``, and ends in the check that a test would make.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor import Shard as ShardPlacement

import harness


def mask_without_a_device(world, fixed):
    scores = torch.ones(3, 3, device=world.device)
    positions = torch.arange(3, device=scores.device if fixed else None)
    masked = scores.masked_fill(positions[:, None] < positions, 0)
    harness.assert_matches(masked, torch.ones(3, 3).tril())


def cache_left_behind(world, fixed):
    model = nn.Sequential(nn.Linear(2, 2))
    if fixed:
        model[0].register_buffer("cache", torch.ones(2), persistent=False)
    else:
        model[0].cache = torch.ones(2)
    harness.assert_on_device(model.to(world.device), world.device)


def sharder_ignores_the_device(world, fixed):
    def shard(table, device):
        return table.chunk(world.size)[world.rank].to(device if fixed else f"cuda:{world.rank}")

    harness.assert_on_device({"table": shard(torch.ones(4, 2), "cpu")}, "cpu")


def scratch_on_the_first_gpu(world, fixed):
    with harness.watch_devices(world.device):
        overflow = torch.zeros(1, device="cuda" if fixed else "cuda:0")
        assert overflow.item() == 0


def gathered_objects_keep_their_devices(world, fixed):
    loss = torch.ones(1, device=world.device)
    losses = [None] * world.size if world.rank == 0 else None
    dist.gather_object(loss.cpu() if fixed else loss, losses)
    if world.rank == 0:
        harness.assert_on_device(
            [each.cuda() for each in losses] if fixed else losses, world.device
        )


def from_local_undoes_offloading(world, fixed):
    parameter = distribute_tensor(torch.ones(4), world.mesh(), [ShardPlacement(0)])
    offloaded = torch.zeros(parameter.to_local().shape, device="cpu")
    state = DTensor.from_local(offloaded, parameter.device_mesh, parameter.placements)
    harness.assert_on_device({"exp_avg": state.to("cpu") if fixed else state}, "cpu")


def cpu_state_over_an_accelerator_group(world, fixed):
    samples_seen = torch.tensor([5])
    synced = samples_seen.to(world.device) if fixed else samples_seen
    dist.all_reduce(synced)
    assert synced.item() == 5 * world.size


def shard_away_from_its_placement(world, fixed):
    metadata = ShardMetadata([world.rank], [1], f"rank:{world.rank}/{world.device}")
    shards = [Shard(torch.ones(1, device=world.device), metadata)]
    table = ShardedTensor._init_from_local_shards(shards, world.size)
    (shard,) = table.local_shards()
    loaded = torch.zeros(1)
    shard.tensor = shard.tensor.copy_(loaded) if fixed else loaded
    harness.assert_on_device(table, world.device)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", self.compute(), persistent=False)

    def compute(self):
        return 2 * 0.5 ** torch.arange(4.0)


def buffer_never_filled(world, fixed):
    with torch.device("meta"):
        model = Rotary()
    model.to_empty(device=world.device).load_state_dict(Rotary().state_dict())
    if fixed:
        model.frequencies.copy_(model.compute())
    harness.assert_matches(model.frequencies, torch.tensor([2, 1, 0.5, 0.25]))
