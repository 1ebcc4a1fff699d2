"""Real models and torch's parallel wrappers run on the simulator, and give the CPU's values."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import Replicate, Shard, parallel, randn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import harness

pytestmark = pytest.mark.ranks(2, device="simcuda")


class First(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)[0]


class Packed(First):
    def forward(self, x):
        packed = rnn.pack_padded_sequence(x, torch.tensor([2, 4, 1]), enforce_sorted=False)
        return rnn.pad_packed_sequence(self.inner(packed)[0])[0]


class Causal(First):
    def forward(self, x):
        mask = torch.ones(4, 4, dtype=torch.bool, device=x.device).triu(1)
        return self.inner(x, mask) * x


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Tanh())


MODELS = {
    "mlp": mlp,
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 2, 2),
    "rnn": lambda: First(nn.RNN(8, 4)),
    "lstm": lambda: First(nn.LSTM(8, 4, 2, bidirectional=True)),
    "packed gru": lambda: Packed(nn.GRU(8, 4)),
    "attention": lambda: Causal(nn.TransformerEncoderLayer(8, 2, 16, dropout=0)),
}


def train(
    model, batch, make_optimizer=lambda params: torch.optim.SGD(params, lr=0.1), forward=None
):
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (forward or model)(batch).square().mean().backward()
        optimizer.step()
    return optimizer


def twins(world, build):
    torch.manual_seed(world.seed)
    on_cpu = build()
    return on_cpu, copy.deepcopy(on_cpu).to(world.device), torch.randn(4, 3, 8)


@pytest.mark.parametrize("name", MODELS)
def test_models_train_as_on_cpu(world, name):
    on_cpu, on_sim, batch = twins(world, MODELS[name])
    train(on_cpu, batch)
    train(on_sim, batch.to(world.device))
    harness.assert_on_device(on_sim, world.device)
    harness.assert_matches(on_sim, on_cpu)
    with torch.inference_mode():
        harness.assert_matches(on_sim.eval()(batch.to(world.device)), on_cpu.eval()(batch))


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_optimizers(world, options):
    on_cpu, on_sim, batch = twins(world, mlp)
    expected = train(on_cpu, batch, lambda params: torch.optim.AdamW(params, **options))
    actual = train(on_sim, batch.cuda(), lambda params: torch.optim.AdamW(params, **options))
    harness.assert_on_device([actual, actual.state_dict()], world.device)
    harness.assert_matches([on_sim, actual], [on_cpu, expected])


def test_sparse_gradients(world):
    on_cpu, on_sim, _ = twins(world, lambda: nn.Embedding(5, 2, sparse=True))
    for make_optimizer in (torch.optim.SparseAdam, torch.optim.SGD):
        train(on_cpu, torch.tensor([1, 1, 3]), make_optimizer)
        train(on_sim, torch.tensor([1, 1, 3]).cuda(), make_optimizer)
    assert on_sim.weight.grad.is_sparse
    harness.assert_matches(on_sim, on_cpu)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(world, reentrant):
    block = nn.Sequential(nn.Dropout(), nn.Linear(64, 1)).to(world.device)
    x = torch.ones(64, device=world.device, requires_grad=True)
    gradients = []
    for forward in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        forward(x).backward()
        gradients.append(x.grad)
        x.grad = None
    assert 0 < gradients[0].count_nonzero() < 64
    harness.assert_matches(*gradients)


def test_compiled_code(world):
    on_cpu, on_sim, batch = twins(world, mlp)
    train(on_cpu, batch)
    train(on_sim, batch.cuda(), forward=torch.compile(on_sim, fullgraph=True))
    harness.assert_matches(on_sim, on_cpu)


def test_object_collectives(world):
    gathered = [None, None]
    dist.all_gather_object(gathered, {"rank": world.rank})
    message = [f"from {world.rank}"]
    dist.broadcast_object_list(message, src=1)
    assert (gathered, message) == ([{"rank": 0}, {"rank": 1}], ["from 1"])


def test_dtensor_random_init_differs_by_shard_and_agrees_by_replica(world):
    first, second = randn(8, device_mesh=world.mesh(), placements=[Shard(0)]).full_tensor().chunk(2)
    assert not torch.equal(first, second)
    harness.assert_replicated(randn(8, device_mesh=world.mesh(), placements=[Replicate()]))


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_sharded_tensor(world):
    spec = ChunkShardingSpec(0, ["rank:0/cuda:0", f"rank:1/{world.device.type}:1"])
    sharded = sharded_tensor.full(spec, (3, 2), 7.0)
    harness.assert_on_device(sharded, world.device)
    harness.assert_matches(sharded, torch.full((3, 2), 7.0))
    whole = None if world.rank else torch.empty(3, 2, device=world.device)
    sharded.gather(0, whole)
    assert world.rank or whole.tolist() == [[7, 7]] * 3


def with_averaging_hook(model):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model.register_comm_hook(None, allreduce_hook)
    return model


def offloaded_fsdp1(model, world):
    offload = fsdp.CPUOffload(offload_params=True)
    return fsdp.FullyShardedDataParallel(model.cpu(), cpu_offload=offload, device_id=world.device)


DDP = nn.parallel.DistributedDataParallel
DATA_PARALLEL = {
    "ddp": lambda model, world: DDP(model, device_ids=[world.rank]),
    "ddp, unused parameters": lambda model, world: DDP(model, find_unused_parameters=True),
    "ddp, bucket views": lambda model, world: DDP(model, gradient_as_bucket_view=True),
    "ddp, hook": lambda model, world: with_averaging_hook(DDP(model)),
    "fsdp1": lambda model, world: fsdp.FullyShardedDataParallel(model, use_orig_params=True),
    "fsdp1, offload": offloaded_fsdp1,
    "fsdp2": lambda model, world: fsdp.fully_shard(model),
    "fsdp2, offload": lambda model, world: fsdp.fully_shard(
        model, offload_policy=fsdp.CPUOffloadPolicy()
    ),
}


@pytest.mark.parametrize("name", DATA_PARALLEL)
def test_data_parallel_training(world, name):
    on_cpu, on_sim, batch = twins(world, mlp)
    wrapped = DATA_PARALLEL[name](on_sim, world)
    train(on_cpu, batch)
    train(wrapped, batch.chunk(2)[world.rank].to(world.device))
    harness.assert_on_device(wrapped.parameters(), "cpu" if "offload" in name else world.device)
    with torch.no_grad():
        harness.assert_matches(wrapped(batch.to(world.device)), on_cpu(batch))


def test_tensor_parallel(world):
    on_cpu, on_sim, batch = twins(world, mlp)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(on_sim, world.mesh(), plan)
    train(on_cpu, batch)
    train(on_sim, batch.to(world.device))
    harness.assert_on_device(on_sim, world.device)
    harness.assert_matches(on_sim, on_cpu)


def test_distributed_checkpoint_into_a_meta_model(world, tmp_path):
    on_cpu, on_sim, _ = twins(world, mlp)
    dcp.save(fsdp.fully_shard(on_sim).state_dict(), checkpoint_id=tmp_path)
    with torch.device("meta"):
        empty = mlp()
    fsdp.fully_shard(empty).to_empty(device="cuda")
    dcp.load(empty.state_dict(), checkpoint_id=tmp_path)
    harness.assert_on_device(empty, world.device)
    harness.assert_matches(empty, on_cpu)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.ranks(1, device="simcuda")
@pytest.mark.thorough
def test_a_transformers_model(world):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    on_cpu, on_sim, _ = twins(world, lambda: LlamaForCausalLM(config))
    tokens = torch.randint(32, (2, 6))
    train(on_cpu, tokens, forward=lambda ids: on_cpu(ids, labels=ids).loss)
    train(on_sim, tokens.cuda(), forward=lambda ids: on_sim(ids, labels=ids).loss)
    harness.assert_matches(on_sim, on_cpu)
