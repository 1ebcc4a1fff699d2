"""Telling which blocks hold parameters, gradients and optimizer state.

That is not known when a block is allocated. So the modules and optimizers are surveyed later: after
a backward pass or an optimizer's step in which the peak has grown, and before a report.
"""

import itertools
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers

from harness._compat.autograd import unobserved
from harness.sim.machine import machine
from harness.sim.memory import storages, usage
from harness.sim.memory.breakdown import GRADIENTS, OPTIMIZER_STATE, OTHER, PARAMETERS
from harness.stand_ins import plain_parts

# A weak reference to a parameter itself would keep torch from swapping it.
_modules = weakref.WeakValueDictionary[int, nn.Module]()
_optimizers = weakref.WeakValueDictionary[int, optimizers.Optimizer]()
_surveyed: list[object] = [None, None]  # the peaks as they were at the last two surveys


def survey() -> None:
    steppers = list(_optimizers.values())
    groups = (group["params"] for each in steppers for group in getattr(each, "param_groups", ()))
    owned = (vars(module).get("_parameters", {}).values() for module in list(_modules.values()))
    with unobserved():
        for state in (state for each in steppers for state in list(each.state.values())):
            _label(OPTIMIZER_STATE, *(state.values() if isinstance(state, dict) else ()))
        for each in list(itertools.chain(*groups, *owned)):
            if isinstance(each, Tensor):  # DeepSpeed and Megatron keep theirs in attributes
                gradient = each.grad if each.is_leaf else None
                _label(GRADIENTS, gradient, vars(each).get("main_grad"))
                _label(PARAMETERS, each, vars(each).get("ds_tensor"))


def survey_if_grown() -> None:
    """Survey twice for each new peak: after the backward pass, and after the step."""
    peaks = [(peak, peak.serial) for each in tuple(usage.by_device.values()) for peak in each.peaks]
    if peaks != _surveyed[0]:
        _surveyed[:] = _surveyed[1], peaks
        survey()
        machine.observers.tell("surveyed")


def _label(role: str, *values: object) -> None:
    for tensor in itertools.chain(*map(plain_parts, values)):
        storage = torch._C._has_storage(tensor) and tensor.untyped_storage()
        if (backing := getattr(storage, "backing", None)) is not None:
            backing.label(role)


def _note_module(module: nn.Module, name: str, parameter: object) -> None:
    if not torch.compiler.is_compiling():
        _modules[id(module)] = module


def _before_step(optimizer: optimizers.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _optimizers[id(optimizer)] = optimizer
        storages.usual_role[0] = OTHER


def _after_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        storages.end_step()
        survey_if_grown()


def install() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_note_module)
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    machine.observers.add(SimpleNamespace(surveying=survey))
