"""The Engine seam, with engines small enough to read. tests/libraries has the real ones."""

import functools

import models
import pytest
import torch
import torch.distributed as dist
from torch import nn

import harness

on_ranks = pytest.mark.ranks(2, device="cpu")


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def flat_engine(model, world, bug=None, is_gathered=True):
    """ZeRO-1: each rank's optimizer has one slice of a flat copy of the weights."""
    parameters = dict(model.named_parameters())
    flatten = nn.utils.parameters_to_vector
    master = flatten(parameters.values()).detach().tensor_split(world.size)[world.rank].clone()
    optimizer = models.adam([master])
    scheduler = halving(optimizer)

    def full_state(model):
        parts = torch.cat(world.gather(master)).split([p.numel() for p in parameters.values()])
        return {n: part.view_as(p) for (n, p), part in zip(parameters.items(), parts, strict=True)}

    def publish():
        model.load_state_dict(full_state(model))

    def step(batch):
        model.zero_grad()
        (loss := (output := model(batch)).square().mean()).backward()
        dist.all_reduce(gradient := flatten(p.grad for p in parameters.values()))
        gradient /= 1 if bug == "summed" else world.size
        master.grad = gradient.tensor_split(world.size)[world.rank].clone()
        if bug != "never steps":
            optimizer.step()
            scheduler.step()
        if bug != "stale weights":
            publish()
        return loss, output

    def save(path):
        state = master, optimizer.state_dict(), scheduler.state_dict()
        torch.save(state, path / f"{world.rank}.pt")

    def load(path):
        weights, moments, schedule = torch.load(path / f"{world.rank}.pt")
        master.copy_(weights)
        optimizer.load_state_dict(moments)
        scheduler.load_state_dict(schedule)
        if bug == "moments lost":
            optimizer.state.clear()
        publish()

    return harness.Engine(model, step, full_state if is_gathered else None, save, load)


def check(world, parallelize=flat_engine, **options):
    return harness.check_training(
        world,
        models.mlp,
        functools.partial(parallelize, **options),
        batches=[models.rows() for _ in range(3)],
        optimizer=models.adam,
        scheduler=halving,
    )


@on_ranks
def test_master_weights_show_everything(world):
    report = check(world)
    assert not report.uncompared and report.compared["gradient"] == 3 * 4
    assert report.compared["optimizer state"] == 3 * 4 * 3


@on_ranks
@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("summed", r"step 1, in gradient 2.bias(.|\n)*exactly world size \(2\) times"),
        ("stale weights", r"step 2, in output(.|\n)*differs is 0 \(Linear\)"),
        ("never steps", r"step 1, in parameter 0.weight(.|\n)*has not changed"),
    ],
)
def test_its_bugs(world, bug, message):
    with pytest.raises(harness.TrainingMismatch, match=message):
        check(world, bug=bug)


@on_ranks
def test_what_it_hides_is_listed(world):
    with pytest.warns(harness.HarnessWarning, match="hides the gradients of 2.bias"):
        report = check(world, is_gathered=False)
    hidden = {"gradient 0.bias", "optimizer state 0.bias (exp_avg)", "hyperparameters of 0.bias"}
    assert hidden <= {*report.uncompared}
    assert report.sharpness == float("inf") and "gradient" not in report.compared


@on_ranks
@pytest.mark.filterwarnings("ignore:the engine hides")
def test_an_optimizer_that_is_none_of_torchs(world):
    def check(divisor):
        def parallelize(model, world):
            def step(batch):
                gradients = torch.autograd.grad(model(batch).square().mean(), [*model.parameters()])
                for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                    dist.all_reduce(gradient)
                    parameter.data -= 0.01 * gradient / divisor

            return harness.Engine(model, step)

        return harness.check_training(world, models.mlp, parallelize, models.rows())

    assert {"output", "loss", "gradient 0.weight"} <= {*check(2).uncompared}
    with pytest.raises(harness.TrainingMismatch, match=r"step 1, in parameter 0\.weight"):
        check(1)


@on_ranks
def test_hiding_all_that_changes_is_no_pass(world):
    def idle(model, world, full_state=None):
        return harness.Engine(model, lambda batch: None, full_state)

    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)

    with pytest.raises(AssertionError, match="nothing of the training was compared"):
        check(world, idle, full_state=lambda model: dict.fromkeys(model.state_dict()))
    with pytest.raises(AssertionError, match="nothing of the training was compared"):
        harness.check_training(world, models.mlp, idle, models.rows(), scheduler=warm_up, steps=1)


def test_its_checkpoint():
    def check(**options):
        return harness.check_checkpoint(
            models.mlp,
            functools.partial(flat_engine, **options),
            batches=[models.rows() for _ in range(4)],
            optimizer=models.adam,
            scheduler=halving,
            world_size=2,
            load_world_size=2,
        )

    assert check().compared["loss"] == 4
    with pytest.raises(harness.TrainingMismatch, match=r"resumed after step 2 .* at step 3"):
        check(bug="moments lost")


def test_misuse():
    with pytest.raises(TypeError, match="takes the model first"):
        harness.Engine(print, print)
    with pytest.raises(TypeError, match=r"function of \(batch\)"):
        harness.Engine(models.mlp(), models.plain_step)
