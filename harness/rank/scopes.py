"""Undoing what a test, an example or a wide fixture did to its rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness._compat import groups as torch_groups
from harness._compat import settings
from harness.rank import groups
from harness.wire.mirror import Changes, Surroundings

_CPU = torch.device("cpu")


def _default_device() -> torch.device:
    """torch keeps it as a function mode, and is slow to find that there is none."""
    return torch.get_default_device() if settings.function_modes() else _CPU


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


_TORCH_SETTINGS: list[tuple[Callable[[], object], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_default_device, _set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (settings.function_modes, settings.leave_function_modes),
]


class Scope:
    """Records what changes between its creation and ``seal()``; ``close()`` reverts that."""

    def __init__(self) -> None:
        self.meshes: dict[object, object] = {}  # and groups
        self.exempt: list[dist.ProcessGroup] = []  # made meanwhile, but owned by another scope
        self.made: list[dist.ProcessGroup] = []
        self._groups_before = torch_groups.alive()
        self._count_before = torch_groups.made_so_far()
        self._surroundings = Surroundings.current()
        self._settings = [get() for get, _ in _TORCH_SETTINGS]
        self._undo: tuple[Changes, list[tuple[Any, Any]], bool] | None = None

    def seal(self) -> None:
        known = self._groups_before + self.exempt
        self.made = [group for group in torch_groups.alive() if group not in known]
        self._undo = (
            self._surroundings.changes_since(Surroundings.current()),
            [
                (restore, before)
                for (get, restore), before in zip(_TORCH_SETTINGS, self._settings, strict=True)
                if get() != before
            ],
            # Counted, because the test may have destroyed its groups itself.
            bool(self.made) or torch_groups.made_so_far() != self._count_before,
        )

    def close(self) -> None:
        if self._undo is None:
            self.seal()
        assert self._undo is not None
        surroundings, changed, made_groups = self._undo
        surroundings.apply()
        for restore, before in changed:
            restore(before)
        if made_groups:
            # The default group stays: the pool retires with it.
            groups.retire(g for g in reversed(self.made) if g is not dist.group.WORLD)
            groups.forget_meshes()
