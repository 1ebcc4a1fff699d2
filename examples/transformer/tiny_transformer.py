"""A language model with tied weights, and how it is spread over a (data, tensor) mesh."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

VOCABULARY, WIDTH, HEAD_WIDTH = 32, 16, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.attention_norm(x)
        heads = (  # a rank has only some of them under tensor parallelism
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        x = x + torch.arange(x.shape[1], device=x.device).sin()[:, None]
        logits = self.head(self.blocks(x))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def shard(model, mesh, retie=True):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
        **{f"blocks.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")},
        **{f"blocks.*.{name}": RowwiseParallel() for name in ("out", "down")},
    }
    parallelize_module(model, mesh["tensor"], plan)
    if retie:  # each of the two layers has just been given a parameter of its own
        model.head.weight = model.embed.weight
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["data"])
    return model
