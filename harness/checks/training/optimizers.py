"""A model's optimizers, schedulers and gradient scaler, and noticing when an optimizer steps."""

import collections
import contextlib
import dataclasses
import numbers
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.checks.training.signatures import asked_for

Settings = dict[str, object]  # a group's hyperparameters, as plain numbers


class Parameters(list[nn.Parameter]):
    """What an optimizer's factory is given: a list of parameters, which knows their names."""

    def __init__(self, parameters: Iterable[nn.Parameter], names: Mapping[Tensor, str]) -> None:
        super().__init__(parameters)
        self._names = names

    def named(self) -> list[tuple[str, nn.Parameter]]:
        """Like ``named_parameters()``, under the unsharded model's names on both sides."""
        if not all(parameter in self._names for parameter in self):
            raise ValueError(
                "FSDP1 has flattened the parameters, so they have no names. Pass it "
                "use_orig_params=True."
            )
        return [(self._names[parameter], parameter) for parameter in self]


@dataclasses.dataclass
class Optimization:
    """What trains one model. Each is as the user's factory returned it, so it may be several."""

    optimizer: Any = None
    scheduler: Any = None
    scaler: Any = None

    @property
    def optimizers(self) -> list[Optimizer]:
        return each_of(self.optimizer)

    @property
    def extras(self) -> dict[str, Any]:
        """What a step, ``save`` or ``load`` may ask for by name."""
        both = {"scheduler": self.scheduler, "scaler": self.scaler}
        return {name: value for name, value in both.items() if value is not None}

    def extras_for(self, function: Callable[..., object]) -> dict[str, Any]:
        return {name: self.extras[name] for name in asked_for(function, self.extras)}

    def extras_state(self, but: Collection[str] = ()) -> dict[str, list[Any]]:
        """The state dicts of the extras, less those that ``but`` names."""
        own = {name: value for name, value in self.extras.items() if name not in but}
        return {name: [each.state_dict() for each in each_of(own[name])] for name in own}

    def load_extras(self, states: Mapping[str, list[Any]]) -> None:
        for name, own in states.items():
            for each, state in zip(each_of(self.extras[name]), own, strict=True):
                each.load_state_dict(state)

    def counters(self) -> Settings:
        """Where the schedulers and the scaler stand."""
        found: Settings = {
            f"scheduler{f'[{index}]' if index else ''} (last_epoch)": scheduler.last_epoch
            for index, scheduler in enumerate(each_of(self.scheduler))
            if hasattr(scheduler, "last_epoch")
        }
        state = {} if self.scaler is None else self.scaler.state_dict()
        return found | {f"scaler ({key.lstrip('_')})": v for key, v in settings_of(state).items()}


def each_of(value: object) -> list[Any]:
    """None, one, or a list, tuple or dict of several, as a list."""
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_entries(state: Mapping[Any, object]) -> dict[str, Tensor | float]:
    """The tensors and numbers in one parameter's state, named as ``step`` or ``history[0]``."""
    return {name: leaf for key, value in state.items() for name, leaf in _leaves(str(key), value)}


def _leaves(path: str, value: object) -> Iterator[tuple[str, Tensor | float]]:
    if isinstance(value, Tensor | int | float):
        yield path, value
    elif isinstance(value, Mapping):
        for index, (key, each) in enumerate(value.items()):
            yield from _leaves(f"{path}[{key if isinstance(key, str | int) else index!r}]", each)
    elif isinstance(value, list | tuple | collections.deque):
        yield from _leaves(path, dict(enumerate(value)))
    elif dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        for name, each in getattr(value, "__dict__", {}).items():
            yield from _leaves(f"{path}.{name}", each)


def settings_of(group: Mapping[str, object]) -> Settings:
    plain = {key: _as_numbers(v) for key, v in group.items() if not key.startswith("param")}
    return {key: value for key, value in plain.items() if value is not None}


def settings_by_parameter(optimizers: Iterable[Optimizer]) -> dict[Tensor, Settings]:
    return {
        parameter: settings
        for optimizer in optimizers
        for group in optimizer.param_groups
        for settings in [settings_of(group)]
        for parameter in group["params"]
    }


def _as_numbers(value: object) -> object:
    if isinstance(value, tuple | list):
        items = [*map(_as_numbers, value)]
        return None if None in items else items
    if isinstance(value, Tensor):
        return value.tolist()
    return value if isinstance(value, numbers.Real) else None


class UpdateWatcher:
    """Calls ``action(optimizer, update)`` when an optimizer is about to use its gradients.

    Updates are numbered from 0, and one lasts until some parameter is stepped again. So several
    optimizers make one update together, as does one that steps its groups one at a time.
    """

    def __init__(
        self,
        action: Callable[[Optimizer, int], object],
        afterwards: Callable[[], object] = lambda: None,
    ) -> None:
        self._action, self._afterwards = action, afterwards
        self._depth = 0  # a step that calls its base class's, or an inner optimizer's, nests
        self._stepped: set[object] = set()
        self.updates = 0

    @contextlib.contextmanager
    def watching(self, optimizers: Sequence[Optimizer] | None) -> Iterator[None]:
        """Watch ``optimizers`` during the block.

        None stands for every torch optimizer in the process.
        """
        with contextlib.ExitStack() as hooks:
            if optimizers is None:
                hooks.enter_context(register_optimizer_step_pre_hook(self._before))
                hooks.enter_context(register_optimizer_step_post_hook(self._after))
            for optimizer in optimizers or ():
                hooks.enter_context(optimizer.register_step_pre_hook(self._before))
                hooks.enter_context(optimizer.register_step_post_hook(self._after))
            yield

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        # GradScaler calls a fused optimizer even after an overflow, and tells it to do nothing.
        if self._depth > 1 or getattr(optimizer, "found_inf", None):
            return None
        if (closure := kwargs.get("closure", (*args, None)[1])) is None:
            self._act(optimizer)
            return None

        def closure_then_action() -> object:
            loss = closure()
            self._act(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure_then_action}

    def _act(self, optimizer: Optimizer) -> None:
        own: set[object] = {*parameters_of(optimizer)} or {optimizer}
        if own & self._stepped or not self.updates:
            self.updates += 1
            self._stepped = set()
        self._stepped |= own
        self._action(optimizer, self.updates - 1)

    def _after(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._afterwards()
