"""torchtitan's Llama, sharded by its own function, with the attention kernels that it picks."""

import copy
import dataclasses

import pytest
import torch
from one_process import on_simcuda, share
from torch.distributed.tensor import distribute_tensor

import harness

pytestmark = on_simcuda("torchtitan", "triton")


def loss_of(model, tokens):
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    logits = model(tokens, positions, model.get_attention_masks(positions))
    return (logits.full_tensor() if hasattr(logits, "full_tensor") else logits).square().mean()


@pytest.mark.parametrize(
    ("tensor_parallel", "reduction"), [(1, "reduce_scatter"), (2, "all_gather")], ids=["fsdp", "tp"]
)
def test_llama(world, tensor_parallel, reduction):
    from torchtitan.distributed import ParallelDims, utils
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    job = llama3_debugmodel()
    job.training.seq_len, job.training.mixed_precision_param = 128, "float32"
    job.parallelism.tensor_parallel_degree = tensor_parallel
    job.parallelism.spmd_backend = "partial_dtensor"
    utils.set_spmd_backend(job.parallelism.spmd_backend)
    config = dataclasses.replace(job.model_spec.model, layers=job.model_spec.model.layers[:1])
    config.update_from_config(config=job)

    torch.manual_seed(0)
    whole = copy.deepcopy(config).build().to(world.device)
    whole.init_weights(buffer_device=world.device)
    tokens = torch.randint(config.vocab_size, (world.size, job.training.seq_len))
    with torch.device("meta"):
        model = config.build()
    job.model_spec.parallelize_fn(
        model,
        parallel_dims=ParallelDims.from_config(job.parallelism, world.size),
        training=job.training,
        parallelism=job.parallelism,
        compile_config=job.compile,
        ac_config=job.activation_checkpoint,
        dump_folder="",
    )
    model.to_empty(device=world.device).init_weights(buffer_device=world.device)
    with torch.no_grad():
        for shard, full in zip(model.parameters(), whole.parameters(), strict=True):
            shard.copy_(distribute_tensor(full.detach(), shard.device_mesh, shard.placements))

    is_split = tensor_parallel == 1
    with world.collectives() as log:
        # torchtitan sums the ranks' gradients, and leaves the division to its loss.
        loss = loss_of(model, share(world, tokens) if is_split else tokens.to(world.device))
        (loss / (world.size if is_split else 1)).backward()
    assert log.counts[reduction] >= 1
    loss_of(whole, tokens.to(world.device)).backward()
    harness.assert_matches(
        [each.grad for each in model.parameters()], [each.grad for each in whole.parameters()]
    )
