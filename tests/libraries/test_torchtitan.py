"""torchtitan's Llama, sharded by its own function, and its trainer with CUDA graphs."""

import copy
import dataclasses
import functools
import json
import re
from pathlib import Path

import pytest
import torch
from one_process import on_simcuda, share
from torch.distributed.tensor import distribute_tensor

import harness

pytestmark, *MARKS = on_simcuda("torchtitan", "triton")
LAUNCHER = str(Path(__file__).parents[2] / "examples/torchtitan_train.py")


def on_ranks(test):
    return functools.reduce(lambda marked, mark: mark(marked), MARKS, test)


def loss_of(model, tokens):
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    logits = model(tokens, positions, model.get_attention_masks(positions))
    return (logits.full_tensor() if hasattr(logits, "full_tensor") else logits).square().mean()


@on_ranks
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


def test_the_trainer_learns_the_same_with_cuda_graphs(simulate, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    assets = tmp_path / "tests/assets"  # where the debug model's configuration looks
    for folder in ("tokenizer", "c4_test"):
        (assets / folder).mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(10)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(assets / "tokenizer/tokenizer.json"))
    (assets / "tokenizer/tokenizer_config.json").write_text('{"eos_token": "0"}')
    rows = ({"text": " ".join(str(3**number))} for number in range(50, 100))
    (assets / "c4_test/data.json").write_text("\n".join(map(json.dumps, rows)))

    def train(*flags):
        given = """
            --module llama3 --config llama3_debugmodel --parallelism.spmd_backend partial_dtensor
            --training.steps 3 --training.seq_len 128 --training.local_batch_size 1 --debug.seed 0
        """
        torchrun = "torchrun", "--standalone", "--nproc-per-node", "2"
        output = simulate(*torchrun, LAUNCHER, *given.split(), *flags)
        assert ("Recorded CUDA graph" in output) == (not flags)
        return sorted(re.findall(r"step: +(\d) .*?loss: +(\S+) .*?grad_norm: +(\S+)", output))

    graphed = train()
    assert graphed == train("--training.disable_cuda_graphs")
    assert float(graphed[-1][1]) < float(graphed[0][1]) - 0.5
