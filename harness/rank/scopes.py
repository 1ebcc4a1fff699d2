"""Undoing what a test, an example or a wide fixture did to its rank."""

import torch.distributed as dist

from harness._compat import groups as torch_groups
from harness._compat import settings
from harness.rank import groups
from harness.wire.mirror import Changes, ProcessState


class Scope:
    """Records what changes between its creation and ``seal()``; ``close()`` reverts that."""

    def __init__(self) -> None:
        self.meshes: dict[object, object] = {}  # and groups
        self.exempt: list[dist.ProcessGroup] = []  # made meanwhile, but owned by another scope
        self.made: list[dist.ProcessGroup] = []
        self._groups_before = torch_groups.alive()
        self._count_before = torch_groups.made_so_far()
        self._surroundings = ProcessState.current()
        self._settings = settings.read()
        self._undo: tuple[Changes, dict[str, object], bool] | None = None

    def seal(self) -> None:
        known = self._groups_before + self.exempt
        self.made = [group for group in torch_groups.alive() if group not in known]
        now = settings.read()
        self._undo = (
            self._surroundings.changes_since(ProcessState.current()),
            {name: old for name, old in self._settings.items() if now[name] != old},
            # Counted, because the test may have destroyed its groups itself.
            bool(self.made) or torch_groups.made_so_far() != self._count_before,
        )

    def close(self) -> bool:
        """Revert the changes, and return whether all of torch's settings could be put back."""
        if self._undo is None:
            self.seal()
        assert self._undo is not None
        surroundings, changed, made_groups = self._undo
        surroundings.apply()
        is_restored = not changed or settings.restore(changed)
        if made_groups:
            # The default group stays: the pool retires with it.
            groups.retire(g for g in reversed(self.made) if g is not dist.group.WORLD)
            groups.forget_meshes()
        return is_restored
