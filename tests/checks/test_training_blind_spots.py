"""What ``check_training`` could overlook: inputs, odd containers, and its own reference."""

import dataclasses
import functools
import os
import types

import models
import pytest
import torch
from torch import nn

import harness

pytestmark = pytest.mark.ranks(2, device="cpu")

WHOLE = {"split_batch": False}
PIPELINE = {**WHOLE, "step": models.pipeline_step, "reference_step": models.plain_step}


def with_input(change, parallelize):
    def changed(model, world):
        first = next(model.children())
        model = parallelize(model, world)
        first.register_forward_pre_hook(lambda _, args: change(args[0], world), prepend=True)
        return model

    return changed


def scaled_backward(factor):
    return lambda x, world: x * factor + (x * (1 - factor)).detach()


def summing_ddp(model, world):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * world.size)
    return models.ddp(model, world)


INPUT_STYLES = {
    "ddp": (models.mlp, models.ddp, {}),
    "ddp, own step": (models.mlp, models.ddp, {"step": models.plain_step}),
    "ddp, summed": (models.mlp, summing_ddp, {"loss": lambda y: y.square().sum() / 100}),
    "every other row": (models.mlp, models.ddp, {"split_batch": lambda b, w: b[w.rank :: 2]}),
    "fsdp1": (models.mlp, models.fsdp1, {}),
    "fsdp2": (models.mlp, models.fsdp2, {}),
    "tensor parallel": (models.mlp, models.tensor_parallel, WHOLE),
    "pipeline": (models.deep_mlp, models.pipeline_stage, PIPELINE),
}


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("style", INPUT_STYLES)
def test_the_gradient_of_the_input(world, style):
    build, parallelize, options = INPUT_STYLES[style]

    def check(change):
        batch = models.rows().requires_grad_()
        changed = with_input(change, parallelize)
        return harness.check_training(world, build, changed, batch, steps=2, **options)

    report = check(lambda x, world: x)
    assert report.compared["gradient"] == 2 * (len([*build().parameters()]) + 1)
    wrong = [scaled_backward(factor) for factor in (1.1, 0.5, 2)]
    if style != "pipeline":  # whose schedule notices this one by itself
        wrong.append(lambda x, world: x.detach())
    for change in wrong:
        with pytest.raises(harness.TrainingMismatch, match="step 1, in gradient input:"):
            check(change)


@pytest.mark.parametrize("split", [True, False])
def test_an_input_that_one_rank_detaches(world, split):
    parallelize = with_input(lambda x, world: x.detach() if world.rank else x, models.ddp)
    batch = torch.ones(4, 6, requires_grad=True)  # rows that cannot be told apart by value
    harness.check_training(world, models.mlp, models.ddp, batch, split_batch=split)
    with pytest.raises(harness.TrainingMismatch, match="gradient input"):
        harness.check_training(world, models.mlp, parallelize, batch, split_batch=split)


def test_a_step_that_splits_its_own_input_and_a_split_that_detaches(world):
    def step(model, optimizer, batch):
        return models.plain_step(model, optimizer, batch.chunk(2)[world.rank])

    check = functools.partial(
        harness.check_training, world, models.mlp, models.ddp, models.rows().requires_grad_()
    )
    assert check(step=step, reference_step=models.plain_step, **WHOLE).compared["gradient"] == 15
    report = check(split_batch=lambda batch, world: batch.detach().chunk(2)[world.rank])
    assert report.uncompared == ("gradient input",)


def test_a_loss_that_does_not_show_the_scale_of_the_inputs_gradient(world):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        output = model(batch)
        output.backward(2 * output.detach() / output.numel())
        optimizer.step()

    batch = models.rows().requires_grad_()
    with pytest.warns(harness.HarnessWarning, match="input's gradient went unchecked"):
        report = harness.check_training(world, models.mlp, models.ddp, batch, step=step)
    assert report.uncompared == ("the scale of the input's gradient",)


SETTINGS = {}


class Configured(nn.Linear):
    factor = 1

    def forward(self, x):
        step = torch.tensor(0.1).double()  # which the default dtype rounds
        return super().forward(x) * self.factor * SETTINGS.get("factor", 1) + (step - 0.1) * 1e8


CHANGES = {
    "a global": lambda patch, shared: patch.setitem(SETTINGS, "factor", 2),
    "a class": lambda patch, shared: patch.setattr(Configured, "factor", 1.001),
    "torch": lambda patch, shared: torch.set_default_dtype(torch.float64),
    "a shared module": lambda patch, shared: shared.weight.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("own_step", [False, True])
def test_parallelize_changes_the_reference_too(world, change, own_step):
    torch.manual_seed(0)
    shared = nn.Linear(2, 2).requires_grad_(False)

    def build():
        return nn.Sequential(Configured(6, 2, dtype=torch.float32), shared)

    def parallelize(model, world):
        CHANGES[change](patch, shared)
        return models.ddp(model, world)

    def step(model, optimizer, batch):
        return models.plain_step(model, optimizer, batch[0])

    batch = (models.rows(), models.rows()) if own_step else models.rows()
    options = {"step": step} if own_step else {}
    harness.check_training(world, build, models.ddp, batch, steps=1, **options)
    with pytest.MonkeyPatch.context() as patch:
        try:
            with pytest.warns(harness.HarnessWarning, match="before parallelize ran") as seen:
                harness.check_training(world, build, parallelize, batch, steps=1, **options)
        finally:
            torch.set_default_dtype(torch.float32)
    assert [each.filename for each in seen] == [__file__]


WEIGHT = 1


class Options:
    weight = 1

    def __init__(self):
        self.own = 1

    def read(self):
        return self.own


def global_weight():
    return WEIGHT * SETTINGS.get("weight", 1) * float(os.environ.get("LOSS_WEIGHT", 1))


@pytest.mark.parametrize(
    "place",
    ["WEIGHT", "SETTINGS", "environ", "Options.weight", "own", "cell", "tensor", "autocast"],
)
def test_parallelize_changes_what_only_the_step_reads(world, monkeypatch, place):
    options, cell, tensor = Options(), 1, torch.ones(())

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        weight = global_weight() * Options.weight * options.read() * cell * tensor
        weight *= torch.finfo(torch.get_autocast_dtype("cpu")).eps * 128
        (model(batch).square().mean() * weight).backward()
        optimizer.step()

    def parallelize(model, world):
        nonlocal cell
        cell = 2 if place == "cell" else 1
        {
            "WEIGHT": lambda: monkeypatch.setitem(globals(), "WEIGHT", 2),
            "SETTINGS": lambda: monkeypatch.setitem(SETTINGS, "weight", 2),
            "environ": lambda: monkeypatch.setenv("LOSS_WEIGHT", "2"),
            "Options.weight": lambda: monkeypatch.setattr(Options, "weight", 2),
            "own": lambda: setattr(options, "own", 2),
            "tensor": lambda: tensor.fill_(2),
            "autocast": lambda: torch.set_autocast_dtype("cpu", torch.float16),
        }.get(place, int)()
        return models.ddp(model, world)

    def harmless(model, world):
        monkeypatch.setitem(SETTINGS, "unread", model)
        return models.ddp(model, world)

    harness.check_training(world, models.mlp, harmless, models.rows(), step=step)
    with pytest.raises(AssertionError, match=f"parallelize changed .*{place}.* gradient"):
        harness.check_training(world, models.mlp, parallelize, models.rows(), step=step)


def test_parallelize_changes_the_learning_rate_of_both_sides(world):
    config = types.SimpleNamespace(lr=0.1)

    def parallelize(model, world):
        config.lr *= world.size
        return models.ddp(model, world)

    def sgd(params):
        return torch.optim.SGD(params, config.lr)

    with pytest.raises(AssertionError, match=r"changed config\.lr.* parameter 0\.weight"):
        harness.check_training(world, models.mlp, parallelize, models.rows(), optimizer=sgd)


@dataclasses.dataclass
class Record:
    value: object


class Remembering(torch.optim.SGD):
    """It keeps nested state that no update reads."""

    def __init__(self, params, nest, factor):
        super().__init__(params, lr=0.1)
        self.nest, self.factor = nest, factor

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["seen"] = self.nest(parameter.grad * self.factor)


NESTS = {
    "seen[1]": lambda value: [None, value],
    "seen['a'][0]": lambda value: {"a": (value,)},
    "seen.value": Record,
}


@pytest.mark.parametrize("path", NESTS)
@pytest.mark.parametrize("parallelize", [models.ddp, models.fsdp2])
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_nested_optimizer_state(world, parallelize, path):
    def check(factor):
        optimizers = {
            name: functools.partial(Remembering, nest=NESTS[path], factor=own)
            for name, own in {"optimizer": factor, "reference_optimizer": 1}.items()
        }
        return harness.check_training(world, models.mlp, parallelize, models.rows(), **optimizers)

    assert check(1).compared["optimizer state"] == 3 * 4
    with pytest.raises(harness.TrainingMismatch) as caught:
        check(1.01)
    assert (caught.value.step, caught.value.name) == (1, f"0.weight ({path})")


def test_a_build_that_returns_one_model_is_named(world):
    torch.manual_seed(0)
    model = models.mlp()
    with pytest.raises(harness.TrainingMismatch) as caught:
        harness.check_training(world, lambda: model, models.ddp, models.rows())
    assert "make a new model each time" in caught.value.__notes__[0]


class Plain:
    def __init__(self, value):
        self.value = value


class Boxing(nn.Linear):
    """It takes its input in a holder, and returns a second result in one."""

    factor = 1

    def __init__(self, hold):
        super().__init__(6, 2)
        self.hold = hold

    def forward(self, batch):
        y = super().forward(batch.value.mul_(2))
        return {"y": y, "more": self.hold(y.detach() * self.factor)}


def with_factor(factor):
    def parallelize(model, world):
        model.factor = factor
        return models.ddp(model, world)

    return parallelize


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hold", [Record, Plain, lambda value: types.SimpleNamespace(value=value)])
def test_batches_and_outputs_in_any_container(world, hold):
    def check(factor):
        build, batch = functools.partial(Boxing, hold), hold(models.rows())
        return harness.check_training(
            world, build, with_factor(factor), batch, loss=lambda out: out["y"].square().mean()
        )

    assert check(1).compared["output"] == 3 * 2 * world.size
    with pytest.raises(harness.TrainingMismatch, match=r"in output\['more'\]\.value"):
        check(2)


def test_a_number_among_the_outputs(world):
    def check(factor):
        build = functools.partial(Boxing, lambda y: y.sum().item())
        harness.check_training(world, build, with_factor(factor), Record(models.rows()), **WHOLE)

    check(1)
    with pytest.raises(harness.TrainingMismatch, match=r"in output\['more'\]"):
        check(2)


class Counting(nn.Linear):
    factor, calls = 1, 0

    def forward(self, x):
        self.calls += self.factor
        return super().forward(x)

    def get_extra_state(self):
        return {"calls": self.calls}


def test_extra_state(world):
    build = functools.partial(Counting, 6, 2)
    harness.check_training(world, build, with_factor(1), models.rows())
    with pytest.raises(harness.TrainingMismatch, match=r"step 1, in buffer _extra_state\['calls"):
        harness.check_training(world, build, with_factor(2), models.rows())


class WithCoarseWeight(nn.Linear):
    def __init__(self, is_used):
        super().__init__(6, 2)
        self.is_used = is_used
        self.coarse = nn.Parameter(torch.randn(6, 2).bfloat16(), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + ((x.bfloat16() @ self.coarse).float() if self.is_used else 0)


def test_an_unused_coarse_weight_widens_no_tolerance(world):
    def check(is_used, factor):
        def parallelize(model, world):
            model.bias.register_hook(lambda gradient: gradient * factor)
            return models.ddp(model, world)

        build = functools.partial(WithCoarseWeight, is_used)
        return harness.check_training(world, build, parallelize, models.rows())

    assert check(True, 1).precision is torch.bfloat16
    assert check(False, 1).precision is torch.float32
    with pytest.raises(harness.TrainingMismatch, match="gradient bias"):
        check(False, 1.005)
