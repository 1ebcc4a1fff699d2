"""The arguments of a training check, validated, and the parts of it that both sides run."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness import seeds
from harness.checks import walk
from harness.checks.differences import is_inexact
from harness.rank.world import World

Step = Callable[[Any, Any, Any], object]
MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

_LEARNING_RATE = 0.01


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of ``check_training``, and the test's seed. Every rank has the same."""

    build: Callable[[], nn.Module]
    parallelize: Callable[[Any, World], nn.Module]
    batch: object
    seed: int
    loss: Callable[[Any], Tensor] | None = None
    optimizer: MakeOptimizer | None = None
    step: Step | None = None
    split_batch: bool | Callable[[Any, World], Any] = True
    full_state: Callable[[Any], Mapping[str, Tensor]] | None = None
    reference_step: Step | None = None
    reference_optimizer: MakeOptimizer | None = None
    precision: torch.dtype | None = None
    offloaded: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.build, nn.Module) or not callable(self.build):
            raise TypeError("build must be a function that makes the model, as in lambda: Net().")
        if isinstance(self.optimizer, Optimizer):
            raise TypeError("optimizer must be a function, as in lambda params: Adam(params).")
        _check_takes("parallelize", self.parallelize, "model", "world")
        for name, parameters in {
            "loss": ["output"],
            "optimizer": ["params"],
            "reference_optimizer": ["params"],
            "step": ["model", "optimizer", "batch"],
            "reference_step": ["model", "optimizer", "batch"],
            "full_state": ["model"],
        }.items():
            if (function := getattr(self, name)) is not None:
                _check_takes(name, function, *parameters)
        if not isinstance(self.split_batch, bool):
            _check_takes("split_batch", self.split_batch, "batch", "world")
        if self.precision is not None and not getattr(self.precision, "is_floating_point", False):
            raise TypeError(
                f"precision must be a dtype such as torch.bfloat16, not {self.precision!r}."
            )
        if self.loss and self.step and self.reference_step:
            raise TypeError("loss serves the default step, which step and reference_step replace.")
        if not walk.tensors_of(self.batch):
            raise TypeError("batch must be a tensor, or a tuple or dict of the model's arguments.")

    def seeded(self, purpose: object) -> contextlib.AbstractContextManager[None]:
        return seeds.seeded(seeds.derive(self.seed, purpose))

    def new_model(self, to_load_into: bool = False) -> nn.Module:
        """One to load into has other random values, or what never changes would look restored."""
        with self.seeded("rebuild" if to_load_into else "build"):
            model = self.build()
        if not isinstance(model, nn.Module):
            raise TypeError(f"build must return a torch.nn.Module, not {model!r}.")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError(
                "build must give real weights, which are what both sides start from. To test meta "
                "initialisation, make the meta model in parallelize and load these into it."
            )
        return model

    def new_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        if self.optimizer is None:
            return torch.optim.SGD(list(parameters), lr=_LEARNING_RATE)
        optimizer = self.optimizer(list(parameters))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer(params) must return an optimizer, not {optimizer!r}.")
        return optimizer

    def share_of(self, batch: object, world: World) -> object:
        """This rank's part of ``batch``, a copy of the job's, which autograd can follow back."""
        if not self.split_batch:
            return batch
        with torch.enable_grad():
            if callable(self.split_batch):
                return self.split_batch(walk.copy_with(batch, Tensor.clone), world)
            return _even_share(batch, world)

    def run_step(
        self, step: Step | None, index: int, model: nn.Module, optimizer: Optimizer, batch: object
    ) -> tuple[Tensor | None, object]:
        """Returns the loss and the output, where the step gave them."""
        __tracebackhide__ = True
        with self.seeded(index), torch.enable_grad():
            result = (step or self.default_step)(model, optimizer, batch)
        loss, output = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if isinstance(loss, int | float):
            loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
        if not (loss is None or (isinstance(loss, Tensor) and loss.numel() == 1)):
            raise TypeError(f"step must return its loss, (loss, output) or None, not {result!r}.")
        return loss, output

    def default_step(self, model: nn.Module, optimizer: Optimizer, batch: object) -> object:
        optimizer.zero_grad()
        output = forward(model, batch)
        loss = (self.loss or mean_square)(output)
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise TypeError(f"loss(output) must return a tensor with one value, not {loss!r}.")
        loss.backward()
        optimizer.step()
        return loss, output


# What check_training takes by keyword, and the other checks pass on.
OPTION_NAMES = tuple(
    f.name for f in dataclasses.fields(Job) if f.default is not dataclasses.MISSING
)


def check_steps(steps: object) -> None:
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a count from 1 up, not {steps!r}.")


def _even_share(batch: object, world: World) -> object:
    found = [leaf for leaf in walk.tensor_leaves(batch) if leaf.value.ndim]
    rows = {len(leaf.value) for leaf in _outermost(found)}
    if len(rows) != 1 or not min(rows) or min(rows) % world.size:
        raise ValueError(
            f"split_batch=True splits dim 0 evenly over {world.size} ranks, and the batch has "
            f"{sorted(rows)} rows. Averaged gradients of uneven parts would weigh rows "
            "unequally. Use a multiple, False, or a function of (batch, world)."
        )
    return walk.copy_with(
        batch, lambda t: t.chunk(world.size)[world.rank] if t.ndim and len(t) in rows else t
    )


def _outermost(found: list[walk.Leaf]) -> list[walk.Leaf]:
    """Beside plain tensors, those in an object's attributes are most often a cache or a table."""
    return [leaf for leaf in found if walk.Role.ATTRIBUTE not in leaf.roles] or found


def forward(model: nn.Module, batch: object) -> object:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def moved(batch: object, device: torch.device | str = "cpu") -> object:
    """A copy, since a model may change its input."""
    return walk.copy_with(
        batch, lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad)
    )


def named_outputs(output: object) -> dict[str, Tensor]:
    """Its tensors and numbers, named as ``output['logits']``."""
    found = [
        leaf
        for leaf in walk.result_leaves(output).values()
        # An object's flags and sizes, such as a cache's, are its bookkeeping.
        if not (isinstance(leaf.value, int) and walk.Role.ATTRIBUTE in leaf.roles)
    ]
    named = {_name(output, leaf): walk.as_tensor(leaf.value) for leaf in found}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def main_outputs(output: object) -> frozenset[str]:
    """The names of its tensors, less what may be a rank's own, such as its heads' cached keys."""
    return frozenset(_name(output, leaf) for leaf in _outermost(walk.tensor_leaves(output)))


def _name(output: object, leaf: walk.Leaf) -> str:
    if dataclasses.is_dataclass(output):  # named like a dict, as transformers' outputs are both
        return "output" + re.sub(r"^\.(\w+)", r"['\1']", leaf.path)
    return f"output{leaf.path}"


def mean_square(output: object, weighted: bool = False) -> Tensor:
    """``weighted`` weighs the features unequally. Behind a LayerNorm, the plain one is constant."""
    terms: list[Tensor] = []
    for leaf in _outermost([each for each in walk.tensor_leaves(output) if is_inexact(each.value)]):
        tensor = leaf.value
        tensor = tensor.float() if tensor.itemsize < 4 else tensor
        if weighted and tensor.ndim > 1:
            tensor = tensor + tensor[..., :1] - 0.5
        terms.append(tensor.abs().square().mean())
    if not terms:
        raise TypeError("the model's output has no float tensor for the default loss. Pass loss=.")
    return sum(terms[1:], terms[0])


@contextlib.contextmanager
def at_each_update(optimizer: Optimizer, action: Callable[[], object]) -> Iterator[None]:
    """Call ``action`` when the optimizer is about to use the gradients."""

    depth = 0  # a subclass's step that calls its base's runs the hooks twice

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal depth
        depth += 1
        if depth > 1:
            return None
        if (closure := kwargs.get("closure", (*args, None)[1])) is None:
            action()
            return None

        def closure_then_action() -> object:
            loss = closure()
            action()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_action}

    def after_step(*_: object) -> None:
        nonlocal depth
        depth -= 1

    with (
        optimizer.register_step_pre_hook(before_step),
        optimizer.register_step_post_hook(after_step),
    ):
        yield


def _check_takes(name: str, function: Callable[..., object], *parameters: str) -> None:
    try:
        with contextlib.suppress(ValueError):  # a builtin may have no signature
            inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise TypeError(
            f"{name} must be a function of ({', '.join(parameters)}), but {error}."
        ) from None
