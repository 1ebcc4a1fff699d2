"""Train transformers' Llama 3 under FSDP2, on random tokens. It is an ordinary GPU script:

harness-sim --gpus 8 --gpu-model H100 --shapes-only torchrun --nproc-per-node 8 train.py
harness-sim --gpu-model H100 --shapes-only --world-size 1024 python train.py --size 405B --tp 8
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, LENGTH = 128_256, 8192
SIZES = {"8B": (4096, 14_336, 32), "70B": (8192, 28_672, 80), "405B": (16_384, 53_248, 126)}


def split_tensors(model, mesh):
    """Apply tensor parallelism, with the norms parallel over the sequence."""
    whole, part = Replicate(), Shard(1)
    plan = {
        "model.embed_tokens": parallel.RowwiseParallel(
            input_layouts=whole, output_layouts=part, use_local_output=False
        ),
        "model.layers.*.*_layernorm": parallel.SequenceParallel(),
        "model.layers.*.self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": part},
            desired_input_kwarg_layouts={"hidden_states": whole},
        ),
        "model.layers.*.mlp": parallel.PrepareModuleInput(
            input_layouts=part, desired_input_layouts=whole
        ),
        "model.norm": parallel.SequenceParallel(),
        "lm_head": parallel.ColwiseParallel(input_layouts=part, output_layouts=whole),
    }
    for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = parallel.ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        style = parallel.RowwiseParallel(output_layouts=part, use_local_output=False)
        plan[f"model.layers.*.{name}"] = style
    parallel.parallelize_module(model, mesh, plan)


def build(size, mesh, tp_mesh=None):
    width, hidden, layers = SIZES[size]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        max_position_embeddings=LENGTH,
        use_cache=False,
    )
    # Tensor parallelism would put its part of every layer on the GPU before FSDP has sharded any.
    with torch.device("cpu" if tp_mesh is None else "meta"):
        model = LlamaForCausalLM(config)
    model.activation_checkpointing_enable()
    if tp_mesh is not None:
        split_tensors(model, tp_mesh)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    if tp_mesh is not None:
        model.to_empty(device="cuda").initialize_weights()
    return model, torch.optim.AdamW(model.parameters())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each tensor")
    given = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    shape = dist.get_world_size() // given.tp, given.tp
    if given.tp == 1:
        model, optimizer = build(given.size, dist.init_device_mesh("cuda", shape[:1]))
    else:
        mesh = dist.init_device_mesh("cuda", shape, mesh_dim_names=("dp", "tp"))
        model, optimizer = build(given.size, mesh["dp"], mesh["tp"])
    for step in range(given.steps):
        ids = torch.randint(VOCABULARY, (1, LENGTH), device="cuda")
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
