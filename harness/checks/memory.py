"""How much device memory does a block use on this rank?"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness import devices
from harness._util import sizes
from harness.checks.placement import Device, resolve_device
from harness.rank.memory import settle


@dataclasses.dataclass(eq=False)
class MemoryUse:
    """Bytes on one device, above what was allocated when the block began. Read it afterwards."""

    peak: int = dataclasses.field(init=False)
    """The most that was allocated at one time."""
    retained: int = dataclasses.field(init=False)
    """What was still allocated when the block ended."""
    _highest: int = dataclasses.field(default=0, repr=False)
    _before: int = dataclasses.field(default=0, repr=False)

    def __getattr__(self, name: str) -> int:
        raise AttributeError(
            f"MemoryUse has only peak and retained, and only after its block: {name}"
        )


_open: list[tuple[torch.device, MemoryUse]] = []


@contextlib.contextmanager
def _before_resets(owner: Any, action: Callable[[], None]) -> Iterator[None]:
    reset = owner.reset_peak_memory_stats

    def act_and_reset(*args: object, **kwargs: object) -> None:
        action()
        reset(*args, **kwargs)

    owner.reset_peak_memory_stats = act_and_reset
    try:
        yield
    finally:
        owner.reset_peak_memory_stats = reset


@contextlib.contextmanager
def watch_memory(device: Device) -> Iterator[MemoryUse]:
    """Measure this rank's memory on a simulated or real GPU. It resets torch's peak counter."""
    target = resolve_device(device)
    if target.type in ("cpu", "meta"):
        raise ValueError(
            f"torch does not count memory on {target}. Run this test with "
            "device='simcuda' or 'cuda'."
        )
    kind = devices.kind_of(target)
    module = kind.module

    def note_peak() -> None:  # blocks may nest, and torch has one counter
        for watched, each in _open:
            if watched == target:
                each._highest = max(each._highest, kind.memory_of(target)[1])

    with module.device(target):
        settle(kind)
        before = kind.memory_of(target)[0]
        kind.allocate_workspaces()
        floor = kind.memory_of(target)[0]
    note_peak()
    module.reset_peak_memory_stats(target)
    use = MemoryUse(_before=before)
    _open.append((target, use))
    try:
        with contextlib.ExitStack() as stack:
            # The block may reset it too.
            for owner in {module, torch.cuda, torch.cuda.memory, torch.accelerator}:
                stack.enter_context(_before_resets(owner, note_peak))
            yield use
    finally:
        note_peak()
        _open.remove((target, use))
        use.peak = use._highest - floor
        with module.device(target):
            settle(kind)
            use.retained = kind.memory_of(target)[0] - before


@contextlib.contextmanager
def assert_peak_memory(device: Device, budget: str | int) -> Iterator[None]:
    """Fail if this rank ever has more than ``budget`` allocated on the device during the block.

    What was allocated before the block counts too, and cuBLAS's usual workspaces do not.
    """
    __tracebackhide__ = True
    limit, target = sizes.parse("budget", budget), resolve_device(device)
    kind = devices.kind_of(target)
    with contextlib.ExitStack() as stack:
        with watch_memory(target) as use:
            explain = stack.enter_context(kind.explaining_peak(target))
            yield
        if (peak := use._before + use.peak) > limit:
            raise AssertionError(
                f"the peak on {target} was {sizes.show(peak)}, which is {sizes.show(peak - limit)} "
                f"over the budget of {sizes.show(limit)}.\n{explain()}".rstrip()
            )
