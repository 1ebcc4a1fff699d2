"""Real loops: batches, schedulers, parameter groups, several optimizers, loss scaling, tokens."""

import dataclasses
import functools
import importlib.util
import itertools

import models
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import harness

pytestmark = pytest.mark.ranks(2, device="cpu")


def batches(count=4):
    return [models.rows() for _ in range(count)]


def check(world, build=models.mlp, parallelize=models.ddp, **options):
    return harness.check_training(world, build, parallelize, **{"batches": batches(), **options})


def mismatch(world, **options):
    with pytest.raises(harness.TrainingMismatch) as caught:
        check(world, **options)
    return caught.value


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2))


def test_labels_that_the_model_does_not_take(world):
    loader = DataLoader(TensorDataset(torch.randn(8, 6), torch.randn(8)), batch_size=4)
    with pytest.raises(TypeError) as caught:
        check(world, batches=loader)
    assert "such as labels, pass step=" in str(caught.getrepr(style="native"))


def test_each_step_has_its_own_batch(world):
    def step(model, optimizer, batch):
        seen.append(batch.clone())
        return models.plain_step(model, optimizer, batch)

    seen, given = [], world.gather(batches(5))[0]
    report = check(world, batches=given, step=step, reference_step=models.plain_step)
    assert report.compared["loss"] == 5
    harness.assert_matches(seen, [batch.chunk(2)[world.rank] for batch in given])


def test_a_step_that_keeps_its_first_batch(world):
    def step(model, optimizer, batch):
        return models.plain_step(model, optimizer, vars(model).setdefault("kept", batch))

    error = mismatch(world, step=step, reference_step=models.plain_step)
    assert (error.step, error.phase) == (2, "loss")


def test_a_shuffled_loader_and_an_endless_generator(world):
    loader = DataLoader(TensorDataset(torch.randn(12, 6)), batch_size=4, shuffle=True)
    assert check(world, batches=loader).compared["loss"] == 3
    assert check(world, batches=iter(models.rows, None), steps=2).compared["loss"] == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch": models.rows()}, TypeError, "You passed both"),
        ({"batches": None}, TypeError, "You passed neither"),
        ({"batches": models.rows()}, TypeError, "pass it as batch"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": [["some text"]]}, TypeError, "return_tensors"),
        ({"steps": 5}, ValueError, "batches has 4"),
        ({"batches": [torch.ones(4, 6), torch.ones(3, 6)]}, ValueError, "drop_last"),
        ({"scheduler": lambda: None}, TypeError, r"function of \(optimizer\)"),
        ({"scheduler": lambda optimizer: None}, TypeError, "must return a scheduler"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, TypeError, "needs a metric"),
        ({"scaler": lambda: 2.0}, TypeError, "must return a GradScaler"),
        ({"scaler": torch.GradScaler, "step": models.plain_step}, TypeError, "take the scaler"),
        ({"optimizer": lambda params: []}, TypeError, "or a list of them"),
    ],
)
def test_misuse(world, options, error, message):
    with pytest.raises(error, match=message):
        check(world, **options)


@pytest.mark.parametrize(
    "scheduler",
    [
        halving,
        warm_up,
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [warm_up(optimizer), halving(optimizer)], [2]
        ),
    ],
    ids=["halving", "from zero", "one cycle", "sequential"],
)
@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_schedulers(world, scheduler):
    report = check(world, parallelize=models.fsdp2, optimizer=models.adam, scheduler=scheduler)
    assert report.compared["hyperparameter"] and not report.skipped_steps


def test_a_scheduler_that_one_rank_steps_alone(world):
    def step(model, optimizer, batch, scheduler, ranks=(0, 1)):
        loss = models.plain_step(model, optimizer, batch)
        if world.rank in ranks:
            scheduler.step()
        return loss

    check(world, scheduler=halving, step=step)
    error = mismatch(world, scheduler=halving, step=functools.partial(step, ranks=[0]))
    assert (error.step, error.phase, error.name) == (1, "hyperparameter", "0.weight (lr)")
    assert "it is 0.01 on rank 1 after the step, expected 0.005" in str(error)


def test_a_learning_rate_that_drifts_too_little_to_show_in_the_weights(world):
    def step(model, optimizer, batch):
        optimizer.param_groups[0]["lr"] *= 1.00001
        return models.plain_step(model, optimizer, batch)

    error = mismatch(world, step=step, reference_step=models.plain_step)
    assert (error.step, error.phase) == (1, "hyperparameter")


@dataclasses.dataclass(frozen=True)
class Example:
    rows: torch.Tensor
    weights: torch.Tensor
    source: str = "a file"


class Weighted(nn.Linear):
    def __init__(self):
        super().__init__(6, 2)

    def forward(self, example=None, *, rows=None, weights=None):
        rows, weights = (example.rows, example.weights) if example else (rows, weights)
        return super().forward(rows) * weights


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.parametrize("kind", ["dict", "dataclass", "BatchEncoding"])
def test_kinds_of_batch(world, kind):
    make = {"dict": dict, "dataclass": lambda fields: Example(**fields)}.get(kind)
    if make is None:
        if not importlib.util.find_spec("transformers"):
            pytest.skip("needs transformers")
        from transformers import BatchEncoding as make
    given = [make({"rows": rows, "weights": torch.rand(12, 1)}) for rows in batches(2)]
    assert check(world, Weighted, batches=given).compared["output"] == 2 * world.size


def in_groups(parameters, spared="bias"):
    named = parameters.named()
    groups = [
        {"params": [p for name, p in named if name == "0.weight"], "lr": 0.1},
        {"params": [p for name, p in named if name.endswith(spared)], "weight_decay": 0},
        {"params": [p for name, p in named if name != "0.weight" and not name.endswith(spared)]},
    ]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.parametrize(
    "parallelize",
    [models.ddp, models.fsdp2, functools.partial(models.fsdp1, use_orig_params=True)],
    ids=["ddp", "fsdp2", "fsdp1"],
)
def test_groups_by_unsharded_name(world, parallelize):
    check(world, parallelize=parallelize, optimizer=in_groups)
    wrong = functools.partial(in_groups, spared="0.bias")
    error = mismatch(world, parallelize=parallelize, optimizer=wrong, reference_optimizer=in_groups)
    assert error.name == "2.bias" and "(weight_decay) differs: it is 0.1" in str(error)


def test_flat_parameters_have_no_names(world):
    with pytest.raises(ValueError, match="use_orig_params=True"):
        check(world, parallelize=models.fsdp1, optimizer=in_groups)


def two_optimizers(parameters):
    matrices, others = ([p for p in parameters if (p.ndim == 2) == own] for own in (True, False))
    return [torch.optim.SGD(matrices, lr=0.1, momentum=0.9), models.adam(others)]


def test_several_optimizers(world):
    def step(model, optimizers, batch, stepped=2):
        model.zero_grad()
        model(batch).square().mean().backward()
        for each in optimizers[:stepped]:
            each.step()

    options = {"optimizer": two_optimizers, "reference_step": step}
    report = check(world, optimizer=two_optimizers, scheduler=lambda both: [*map(halving, both)])
    assert report.compared["optimizer state"] == 4 * (2 + 2 * 3)
    check(world, step=step, **options)
    error = mismatch(world, step=functools.partial(step, stepped=1), **options)
    assert (error.step, error.name) == (1, "2.bias")


def scaled_step(model, optimizer, batch, scaler, is_unscaled=True):
    optimizer.zero_grad()
    with torch.autocast(batch.device.type, torch.float16):
        loss = model(batch).float().square().mean()
    scaler.scale(loss).backward()
    if is_unscaled:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    scaler.step(optimizer)
    scaler.update()
    return loss


@pytest.mark.ranks(2, device="simcuda")
def test_a_scaler_that_skips_a_step(world):
    options = {
        "scaler": lambda: torch.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-20),
        "scheduler": halving,
        "optimizer": models.adam,
        "reference_step": scaled_step,
    }
    report = check(world, step=scaled_step, **options)
    assert report.skipped_steps == (1,) and report.precision is torch.float16
    assert report.compared["gradient"] == 3 * 4
    error = mismatch(world, step=functools.partial(scaled_step, is_unscaled=False), **options)
    assert (error.step, error.phase) == (2, "gradient")


@pytest.mark.ranks(2, device="simcuda")
def test_ranks_must_skip_together(world):
    def step(model, optimizer, batch, scaler):
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean()).backward()
        if scaler.get_scale() > 10 and world.rank == 0:  # an overflow in one shard
            next(model.parameters()).grad.view(-1)[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()

    def run(kind):
        return functools.partial(kind, "cuda", init_scale=16.0)

    options = {"parallelize": models.fsdp1, "step": step}
    assert check(world, scaler=run(ShardedGradScaler), **options).skipped_steps == (1,)
    error = mismatch(world, scaler=run(torch.GradScaler), **options)
    assert "rank 1 called it in a step that the reference skipped" in str(error)


def test_a_scaler_that_skips_every_step_is_no_pass(world):
    with pytest.raises(AssertionError, match="not finite in any step"):
        check(
            world,
            batches=[rows * 1e3 for rows in batches(2)],
            scaler=lambda: torch.GradScaler("cpu", init_scale=2.0**127),
        )


def padded():
    labels = models.tokens()
    labels[:5, 1:] = -100
    return {"tokens": models.tokens(), "labels": labels}


def token_step(count_of):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        logits, labels = model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten()
        total = nn.functional.cross_entropy(logits, labels, reduction="sum")
        (loss := total / count_of((labels != -100).sum())).backward()
        optimizer.step()
        return loss

    return step


def test_a_loss_over_unequal_numbers_of_tokens(world):
    def mean_count(count):
        dist.all_reduce(count)
        return count / world.size

    local = token_step(lambda count: count)
    options = {"build": models.Tied, "batches": [padded(), padded()], "reference_step": local}
    check(world, step=token_step(mean_count), **options)
    error = mismatch(world, step=local, **options)
    assert error.phase == "gradient" and "a mean over its own tokens" in str(error)


def test_accumulation_over_several_batches(world):
    def step(model, optimizer, batch, is_synchronized=True):
        model.calls = getattr(model, "calls", 0) + 1
        if model.calls % 2 or not is_synchronized:
            with model.no_sync():
                model(batch).square().mean().backward()
        else:
            model(batch).square().mean().backward()
        if not model.calls % 2:
            optimizer.step()
            optimizer.zero_grad()

    assert check(world, step=step, scheduler=halving).skipped_steps == (1, 3)
    error = mismatch(world, step=functools.partial(step, is_synchronized=False))
    assert (error.step, error.phase) == (2, "gradient")


def test_a_step_that_fetches_its_own_data(world):
    """Its iterator serves the sharded steps and then the reference's, so they cannot take turns."""

    def step(model, optimizer, batch):
        return models.plain_step(model, optimizer, batch * next(factors))

    factors = itertools.cycle([1, 2, 3])
    options = {"batches": None, "batch": torch.randn(2, 1024), "step": step}
    assert check(world, lambda: nn.Linear(1024, 1024), **options).sharpness > 0
