"""A ``Partial`` gradient is summed by the check in one order, and by the optimizer in another."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import harness

pytestmark = [
    pytest.mark.ranks(4, device="cpu"),
    pytest.mark.filterwarnings("ignore::harness.HarnessWarning"),  # of the unchecked gradient
]


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(64)), nn.Parameter(torch.ones(64))

    def forward(self, x):
        return x * self.weight + self.bias


def by_rows(model, world):
    return distribute_module(
        model,
        world.mesh(),
        input_fn=lambda _, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0)]),
        output_fn=lambda _, output, mesh: output.full_tensor(),
    )


def check(world, mean, **options):
    """The weight's gradient is the columns' ``mean``, out of terms whose size is about 1."""
    batch = torch.randn(4, 64)
    batch += mean - batch.mean(0)
    return harness.check_training(
        world, Affine, by_rows, batch, loss=torch.sum, split_batch=False, **options
    )


@pytest.mark.parametrize("mean", [1e-3, 1e-5, 0])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
def test_terms_that_cancel_are_no_mismatch(world, mean, optimizer):
    assert check(world, mean, optimizer=optimizer).compared["optimizer state"]


@pytest.mark.parametrize("mean", [1, 1e-3])
def test_an_optimizer_that_is_slightly_off_is_still_caught(world, mean):
    class Off(torch.optim.Adam):
        def step(self):
            super().step()
            self.state[self.param_groups[0]["params"][0]]["exp_avg"].mul_(1.005)

    with pytest.raises(harness.TrainingMismatch, match=r"step 1, in optimizer state weight"):
        check(world, mean, optimizer=Off, reference_optimizer=torch.optim.Adam)
