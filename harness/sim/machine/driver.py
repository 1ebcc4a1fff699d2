"""CUDA's driver: when it starts, which devices a process sees, and what a fork does to it."""

import os
from collections.abc import Callable, Sequence

from harness._util.callers import where


class Driver:
    """It is started from the first, unless ``start_at_first_use`` is called."""

    def __init__(self) -> None:
        self.slots: Sequence[int] = ()  # where each of this process's devices is, among all nodes'
        self.slots_of_node = range(0)
        self.has_other_nodes = False
        self.is_forked = False  # from a process in which the driver had started
        self.awaits_init = False  # whether torch.cuda has yet to count as initialised
        self._find_slots: Callable[[], Sequence[int]] | None = None  # until it has started
        os.register_at_fork(after_in_child=self._note_fork)

    def place(self, slots: range, nodes: int = 1) -> None:
        """Put the process on the node that has those GPUs."""
        self.slots = self.slots_of_node = slots
        self.has_other_nodes = nodes > 1

    def start_at_first_use(self, find_slots: Callable[[], Sequence[int]]) -> None:
        """Put off the start, as CUDA does. Until then the process may fork and pick devices."""
        self._find_slots, self.awaits_init = find_slots, True

    def start(self) -> int:
        """Count the devices as CUDA's runtime does. That fixes them, and spoils later forks."""
        if (find_slots := self._find_slots) is not None:
            self.slots, self._find_slots = find_slots(), None
        return len(self.slots)

    def refuse_if_forked(self) -> None:
        if self.is_forked:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess: like a GPU, simcuda cannot be "
                "used in a process forked from one that has used it, if only for "
                "torch.cuda.is_available(). Use the 'spawn' start method. Keep a DataLoader's "
                "dataset and collate_fn on the CPU, and move each batch in the rank itself. "
                f"Used at {where()}."
            )

    def _note_fork(self) -> None:
        self.is_forked = self._find_slots is None and bool(self.slots)
