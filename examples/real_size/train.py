"""Train transformers' Llama 3 under FSDP2, on random tokens. It is an ordinary GPU script:

harness-sim --gpus 8 --gpu-model H100 --shapes-only torchrun --nproc-per-node 8 train.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, LENGTH = 128_256, 8192
SIZES = {"8B": (4096, 14_336, 32), "70B": (8192, 28_672, 80), "405B": (16_384, 53_248, 126)}


def build(size, mesh):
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
    model = LlamaForCausalLM(config)
    model.activation_checkpointing_enable()
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model, torch.optim.AdamW(model.parameters())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model, optimizer = build(given.size, dist.init_device_mesh("cuda", (dist.get_world_size(),)))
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
