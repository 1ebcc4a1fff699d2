"""Tiny models, and how they train in one process on the CPU."""

import copy
import importlib.util

import pytest
import torch
from torch import nn

STEPS, RATE = 2, 0.1
# The libraries use much that torch has deprecated. Our own warnings still fail a test.
only_our_warnings = pytest.mark.filterwarnings(
    "ignore", "error::harness.HarnessWarning", "ignore:Not checked"
)


def needs(*libraries):
    missing = [name for name in libraries if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}: see docs/compatibility.md")


def on_simcuda(*libraries, size=2):
    """The marks of a file whose tests import their libraries in the ranks, where CUDA is there."""
    return [
        needs(*libraries),
        pytest.mark.ranks(size, device="simcuda", timeout=600),  # most of it is for imports
        pytest.mark.usefixtures("twice"),
        only_our_warnings,
    ]


def mlp():
    """With a batch. Both are the same on all ranks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 8)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config), torch.randint(32, (4, 6))


def mean_square(model, batch):
    return model(batch).square().mean()


def next_token_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=RATE, momentum=0.5)


def trained(model, batch, loss=mean_square, optimizer=sgd):
    """The state dict of a copy, after the whole batch has trained it."""
    model = copy.deepcopy(model)
    before = copy.deepcopy(model.state_dict())
    updater = optimizer([each for each in model.parameters() if each.requires_grad])
    for _ in range(STEPS):
        updater.zero_grad()
        loss(model, batch).backward()
        updater.step()
    after = model.state_dict()
    assert max((after[name] - before[name]).abs().max() for name in after) > 1e-3
    return after


def share(world, batch):
    return batch.chunk(world.size)[world.rank].to(world.device)
