"""A mismatch leads to its cause, and a pass says how sharp it was."""

import functools
import re

import models
import pytest
import torch
from torch import nn

import harness

pytestmark = [
    pytest.mark.ranks(2, device="cpu"),
    pytest.mark.filterwarnings("ignore:FSDP2-wrapped"),
]


def mismatch(world, build, parallelize, batch, **options):
    with pytest.raises(harness.TrainingMismatch) as caught:
        harness.check_training(world, build, parallelize, batch, **options)
    return caught.value


@pytest.mark.parametrize("wrap", [models.ddp, models.fsdp1, models.fsdp2])
def test_the_first_module_whose_output_differs(world, wrap):
    def parallelize(model, world):
        model.block.norm.eps = 0.1 if world.rank else model.block.norm.eps
        return wrap(model, world)

    error = mismatch(world, models.Tied, parallelize, models.tokens())
    assert (error.phase, error.module) == ("output", "block.norm")
    assert "the first module whose output differs is block.norm (LayerNorm), on rank 1" in str(
        error
    )


def test_a_slice_of_an_output_is_not_blamed(world):
    def parallelize(model, world):
        models.tensor_parallel(model, world)[2].register_forward_hook(lambda _, x, out: out + 1)
        return model

    assert mismatch(world, models.mlp, parallelize, models.rows(), split_batch=False).module == "2"


def test_a_module_that_goes_wrong_in_a_later_step(world):
    def parallelize(model, world):
        calls = iter([1, 2, 2])
        model[1].register_forward_hook(lambda _, x, out: out * next(calls))
        return models.ddp(model, world)

    error = mismatch(world, models.mlp, parallelize, models.rows())
    assert (error.step, error.module) == (2, "1")


class Functional(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.rand_like(x))


@pytest.mark.parametrize(
    ("build", "has_run"),
    [
        (lambda: Functional(6, 6), True),
        (lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), True),
        (lambda: models.mlp().append(nn.Dropout()).eval(), False),
        (lambda: models.mlp().append(nn.Dropout(0)), False),
        (lambda: Noisy(6, 6), False),
    ],
    ids=["functional", "attention", "eval", "p=0", "other randomness"],
)
def test_dropout_is_blamed_only_if_it_ran(world, build, has_run):
    def parallelize(model, world):
        model.register_forward_hook(lambda _, x, out: out + 1)
        return models.ddp(model, world)

    error = mismatch(world, build, parallelize, torch.randn(4, 3, 6))
    assert ("turn dropout off" in str(error)) == has_run


def wide(dtype):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "target"), [(torch.float32, 1e-3), (torch.bfloat16, 0.02), (torch.float16, 5e-3)]
)
def test_an_error_of_the_reported_size_is_caught(world, dtype, target):
    def check(name=None, factor=1):
        def scale(parameter):
            parameter.grad.mul_(factor)

        def step(model, optimizer, batch):
            optimizer.zero_grad()
            model(batch).float().square().mean().backward()
            if name and hasattr(model, "module"):
                scale(model.module.get_parameter(name))
            optimizer.step()

        build = functools.partial(wide, dtype)
        return harness.check_training(world, build, models.ddp, batch, step=step, steps=1)

    batch = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    report = check()
    assert 0 < report.sharpness <= target
    printed = float(re.search(r"off by (\S+)% would have been caught", str(report))[1]) / 100
    assert report.sharpness <= printed <= 1.1 * report.sharpness
    for name, sign in (("0.weight", 1), ("2.bias", -1)):
        with pytest.raises(harness.TrainingMismatch, match=f"gradient {name}"):
            check(name, 1 + sign * report.sharpness)
    check("0.weight", 1 + report.sharpness_by_gradient["0.weight"] / 4)


def test_a_model_too_large_to_go_through_the_driver(world):
    def check(factor):
        def spoil(weight):
            weight.grad.to_local()[-1, -1] += factor * world.rank

        def parallelize(model, world):
            models.fsdp2(model, world).weight.register_post_accumulate_grad_hook(spoil)
            return model

        build, batch = lambda: nn.Linear(1024, 1024), torch.randn(4, 1024)
        with world.collectives() as log:
            harness.check_training(world, build, parallelize, batch, optimizer=models.adam)
        return log

    assert set(check(0).counts) == {"all_gather", "reduce_scatter"}
    with pytest.raises(harness.TrainingMismatch, match=r"1 of 1048576 .* is \[1023, 1023\]"):
        check(0.01)
