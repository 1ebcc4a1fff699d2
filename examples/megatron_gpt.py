"""Megatron-core's GPT, trained by its own schedule, DDP and distributed optimizer.

harness-sim --gpus 4 torchrun --nproc-per-node 4 examples/megatron_gpt.py --tp 2
"""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

# Layers, width, heads, vocabulary and tokens
SIZES = {"tiny": (2, 32, 4, 128, 16), "6.7B": (32, 4096, 32, 51_200, 2048)}


def forward(batches, model):
    tokens = next(batches)
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    positions = torch.arange(inputs.size(1), device="cuda")[None]
    losses = model(inputs, positions, None, labels=labels)
    return losses, lambda each: (each.mean(), each.mean().detach())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--tp", type=int, default=1, help="the size of tensor parallelism")
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    layers, width, heads, vocabulary, length = SIZES[given.size]

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(given.tp)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        tensor_model_parallel_size=given.tp,
        finalize_model_grads_func=distributed.finalize_model_grads,
        **precision,
    )
    gpt = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), vocabulary, length)
    sharded = {"use_distributed_optimizer": True}
    reducing = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded)
    model = distributed.DistributedDataParallel(config, reducing, gpt.to("cuda", torch.bfloat16))
    adam = optimizer.OptimizerConfig(lr=0.01, **precision, **sharded)
    updater = optimizer.get_megatron_optimizer(adam, [model])

    tokens = torch.arange(length + 1, device="cuda")[None] + parallel_state.get_data_parallel_rank()
    for step in range(given.steps):
        model.zero_grad_buffer()
        updater.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=itertools.repeat(tokens),
            model=model,
            num_microbatches=2,
            seq_length=length,
            micro_batch_size=1,
        )
        updater.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[0].item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
