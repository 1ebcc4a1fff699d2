"""torch's own parallel training has no race, by its own waits, but for those in docs/faults.md."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.tensor import Shard, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def layers(device="cuda"):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(4))).to(device)


def train(model, steps=3, accumulate=1):
    """Nothing here makes the host wait, which would hide a missing wait between steps."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(steps):
        for _ in range(accumulate):
            loss = (model(torch.ones(4, 8, device="cuda")).float() - 1).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    assert losses[-1].item() < losses[0].item()


def ddp(hook=None, state=None, **options):
    model = DistributedDataParallel(layers(), bucket_cap_mb=1e-4, **options)
    if hook is not None:
        model.register_comm_hook(state, hook)
    return model


def ddp_made_on_a_side_stream():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        model = ddp()
    torch.cuda.current_stream().wait_stream(side)
    return model


def power_sgd():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    return ddp(powerSGD_hook.powerSGD_hook, state)


def fsdp1(device="cuda", **options):
    policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    own = torch.cuda.current_device()
    return fsdp.FullyShardedDataParallel(
        layers(device), auto_wrap_policy=policy, device_id=own, **options
    )


def fsdp1_offloaded_whole(**options):
    """The root has a layer of its own, which backward is done with before it fetches the next."""
    model = layers("cpu")
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.CustomPolicy(list(model)[1:3].__contains__),
        device_id=torch.cuda.current_device(),
        sharding_strategy=fsdp.ShardingStrategy.NO_SHARD,
        cpu_offload=fsdp.CPUOffload(True),
        **options,
    )


def fsdp2(prefetch=False, **options):
    model = layers()
    for module in (*model, model):
        fsdp.fully_shard(module, **options)
    for at, layer in enumerate(model if prefetch else ()):
        layer.set_modules_to_forward_prefetch(list(model)[at + 1 : at + 3])
        layer.set_modules_to_backward_prefetch(list(model)[max(0, at - 2) : at])
    return model


MODELS = {
    "ddp": ddp,
    "ddp-bucket-views": functools.partial(ddp, gradient_as_bucket_view=True),
    "ddp-unused": functools.partial(ddp, find_unused_parameters=True),
    "ddp-static": functools.partial(ddp, static_graph=True),
    "ddp-allreduce-hook": functools.partial(ddp, default_hooks.allreduce_hook),
    "ddp-fp16-hook": functools.partial(ddp, default_hooks.fp16_compress_hook),
    "ddp-quantizing-hook": functools.partial(ddp, quantization_hooks.quantization_pertensor_hook),
    "ddp-power-sgd": power_sgd,
    "ddp-side-stream": ddp_made_on_a_side_stream,
    "ddp-on-gloo": lambda: ddp(process_group=dist.new_group(backend="gloo")),
    "fsdp1": fsdp1,
    "fsdp1-prefetch": functools.partial(fsdp1, forward_prefetch=True, use_orig_params=True),
    "fsdp1-offload": functools.partial(fsdp1, "cpu", cpu_offload=fsdp.CPUOffload(True)),
    "fsdp1-offload-whole": fsdp1_offloaded_whole,
    "fsdp1-offload-whole-originals": functools.partial(fsdp1_offloaded_whole, use_orig_params=True),
    "fsdp1-bf16": functools.partial(fsdp1, mixed_precision=fsdp.MixedPrecision(torch.bfloat16)),
    "fsdp2": fsdp2,
    "fsdp2-prefetch": functools.partial(fsdp2, prefetch=True),
    "fsdp2-offload": functools.partial(fsdp2, offload_policy=fsdp.CPUOffloadPolicy()),
    "fsdp2-unsharded": functools.partial(fsdp2, reshard_after_forward=False),
    "fsdp2-bf16": functools.partial(
        fsdp2, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.ranks(2, device="simcuda")
def test_data_parallel(world, name):
    train(MODELS[name](), accumulate=2)


@pytest.mark.ranks(2, device="simcuda", verify=False)
def test_the_callbacks_of_a_hook_keep_their_order_with_no_checks(world):
    train(power_sgd(), steps=6)


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.ranks(2, device="simcuda")
def test_ddp_with_its_own_mixed_precision(world, as_views):
    """The values are not compared: its first step reduces a bucket that nothing has written."""
    policy = _MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    model = ddp(mixed_precision=policy, gradient_as_bucket_view=as_views)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        output = model(torch.ones(4, 8, device="cuda"))
        output.sum().backward()
        assert (output.dtype, model.module[0][0].weight.grad.dtype) == (torch.bfloat16, torch.float)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.ranks(2, device="simcuda")
def test_ddp_with_the_optimizer_in_backward(world):
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = layers()
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    model, losses = DistributedDataParallel(model), []
    for _ in range(3):
        losses.append((model(torch.ones(4, 8, device="cuda")) - 1).square().mean())
        losses[-1].backward()
    assert losses[-1].item() < losses[0].item()


@pytest.mark.parametrize("library", ["fsdp1", "fsdp2"])
@pytest.mark.ranks(4, device="simcuda")
def test_hybrid_sharding(world, library):
    mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicas", "shards"))
    if library == "fsdp2":
        train(fsdp2(mesh=mesh), accumulate=2)
    else:
        train(fsdp1(device_mesh=mesh, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD))


@pytest.mark.ranks(4, device="simcuda")
def test_tensor_parallel_under_fsdp2(world):
    mesh, model = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp")), layers()
    plan = {
        "0.0": parallel.ColwiseParallel(),
        "1.0": parallel.RowwiseParallel(output_layouts=Shard(0)),
        "2.0": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "3.0": parallel.RowwiseParallel(),
    }
    parallel.parallelize_module(model, mesh["tp"], plan)
    train(fsdp.fully_shard(model, mesh=mesh["dp"]))


@pytest.mark.parametrize("rotation", ["allgather", "alltoall"])
@pytest.mark.ranks(2, device="simcuda")
def test_context_parallel(world, rotation):
    from torch.distributed.tensor.experimental import _attention, context_parallel

    _attention.set_rotate_method(rotation)
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 128, 8, device="cuda") for _ in range(3)]
    mesh = dist.init_device_mesh("cuda", (2,))
    with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[2, 2, 2]):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        F.scaled_dot_product_attention(*leaves, is_causal=True).sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in leaves)


@pytest.mark.parametrize("name", ["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"])
@pytest.mark.ranks(2, device="simcuda")
def test_pipeline(world, name):
    model, count = layers(), 4 if name.startswith("Interleaved") else 2
    own = range(world.rank, count, 2)
    stages = [pipelining.PipelineStage(model[at], at, count, world.device) for at in own]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if count == 4 else stages[0], 4, loss_fn=F.mse_loss
    )
    for _ in range(2):
        batch = torch.ones(8, 8, device="cuda")
        schedule.step(batch) if world.rank == 0 else schedule.step(target=batch)
    assert model[world.rank][0].weight.grad.any()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.ranks(2, device="simcuda", backend="cpu:gloo,cuda:nccl")
def test_checkpoint_while_training_goes_on(world, tmp_path, is_async):
    model = fsdp2()
    train(model)
    before = {name: value.full_tensor() for name, value in model.state_dict().items()}
    saving = (dcp.async_save if is_async else dcp.save)(model.state_dict(), checkpoint_id=tmp_path)
    train(model)
    if is_async:
        saving.result()
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close({name: value.full_tensor() for name, value in state.items()}, before)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.ranks(1, device="simcuda")
def test_pinned_loader(world, workers):
    rows = torch.arange(32.0).reshape(16, 2)
    loader = torch.utils.data.DataLoader(rows, 4, pin_memory=True, num_workers=workers)
    total = torch.zeros((), device="cuda")
    for batch in loader:
        assert batch.is_pinned()
        total += batch.cuda(non_blocking=True).sum()
    assert total.item() == rows.sum()


@pytest.mark.ranks(2, device="simcuda")
def test_data_parallel_in_threads(world):
    if world.rank == 0:
        train(nn.DataParallel(layers()))


@pytest.mark.ranks(1, device="simcuda")
def test_activations_saved_on_the_host(world):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        train(layers())
