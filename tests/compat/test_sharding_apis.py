"""_compat's eager, functional, sharded and wrappers, on two ranks."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor, Shard

from harness._compat import eager, functional, modules, sharded, tensors, wrappers

pytestmark = pytest.mark.ranks(2, device="cpu")


def test_eager_collectives(world):
    assert eager.premul_sum(0.5) == dist.ReduceOp.PREMUL_SUM
    assert isinstance(eager.default_store(), dist.Store)
    x, y = torch.ones(1), torch.ones(2)
    with eager.coalescing(dist.group.WORLD, True) as manager:
        dist.all_reduce(x)
        dist.all_reduce(y)
    manager.wait()
    assert torch.cat([x, y]).tolist() == [2, 2, 2]
    work = dist.all_reduce(x, async_op=True)
    assert isinstance(work.get_future(), eager.Future)
    work.wait()


def test_functional_collectives(world):
    total = functional.funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    assert tensors.is_traceable_wrapper_subclass(total)
    assert type(functional.unwrapped(total)) is type(functional.waited(total)) is torch.Tensor
    assert total.item() == 2
    assert functional.has_derivative("all_reduce")
    assert callable(functional.OPS.all_reduce)
    assert callable(functional.AUTOGRAD_OPS.all_to_all_single)


def test_dtensor(world):
    local = torch.ones(2)
    shard = sharded.local_tensor(DTensor.from_local(local, world.mesh(), [Shard(0)]))
    assert shard.data_ptr() == local.data_ptr() and sharded.local_tensor(local) is local
    for name in sharded.BOOKKEEPING_MODULES:
        importlib.import_module(name)


@pytest.mark.filterwarnings("ignore:.*DTensor")  # which torch advises instead
def test_sharded_tensor(world):
    places = ["rank:0/cpu", "rank:1/cpu"]
    shards = [sharded.ShardMetadata([rank], [1], places[rank]) for rank in range(2)]
    properties = {"dtype": torch.float32, "layout": torch.strided}
    properties |= {"pin_memory": False, "requires_grad": False}
    for spec in sharded.ChunkShardingSpec(0, places), sharded.EnumerableShardingSpec(shards):
        tensor = sharded.ShardedTensor(spec, 2, **properties)
        assert tensor.metadata().shards_metadata == shards
        assert sharded.group_of(tensor) is dist.group.WORLD


def test_wrapped_child(world):
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda layer: FSDP(layer, device_id=world.device),
        checkpoint_wrapper,
        lambda layer: torch.compile(layer, backend="eager"),
    ):
        wrapper = wrap(layer := nn.Linear(2, 2))
        assert modules.children(wrapper) == {wrappers.wrapped_child(wrapper): layer}
        assert wrappers.wrapped_child(layer) is None


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(world, use_orig_params):
    layer = nn.Linear(4, 4)
    whole = layer.weight.detach().flatten().clone()
    model = FSDP(
        layer,
        device_id=world.device,
        use_orig_params=use_orig_params,
        mixed_precision=fsdp.MixedPrecision(reduce_dtype=torch.bfloat16),
    )
    weight, bias = wrappers.flat_shards(model)
    assert weight[:4] == (layer, "weight", (4, 4), 10 * world.rank)
    assert weight.owner[weight.span].equal(whole.split(10)[world.rank])
    assert (bias.span is None) == (world.rank == 0)
    assert wrappers.is_flat(weight.owner) != wrappers.uses_orig_params(model) == use_orig_params
    assert wrappers.declared_dtypes(model) == {torch.bfloat16}
    assert not wrappers.declares_offload(model)


def test_fsdp2(world):
    model = fsdp.fully_shard(
        nn.Linear(2, 2),
        mesh=world.mesh(),
        mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.float16),
        offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False),
    )
    assert wrappers.declared_dtypes(model) == {torch.float16}
    assert wrappers.declares_offload(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # TorchScript
def test_zero(world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    parameters = list(nn.Linear(2, 2).parameters())
    zero = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.25)
    inner = wrappers.inner_optimizer(zero)(parameters)
    assert type(inner) is torch.optim.Adam and inner.defaults["lr"] == 0.25
    assert wrappers.inner_optimizer(inner) is None
