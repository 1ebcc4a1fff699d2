"""Reading a device's memory counter once nothing transient is left in it."""

import gc
import time

from harness.devices import DeviceKind

_LET_GO_SECONDS = 0.5


def settle(kind: DeviceKind) -> None:
    gc.collect()
    kind.release_workspaces()


def growth_since(before: int, kind: DeviceKind) -> int:
    """The bytes that stay allocated on all devices beyond ``before``.

    A backend's thread wakes a call's waiter first, and lets go of the call's tensors afterwards.
    """
    settle(kind)
    give_up = time.monotonic() + _LET_GO_SECONDS
    while kind.allocated() > before and time.monotonic() < give_up:
        time.sleep(0.002)
    if kind.allocated() > before:
        settle(kind)
    return max(0, kind.allocated() - before)


class Sweeper:
    """Collects cyclic garbage that holds device memory, before the next user of a rank sees it.

    Left to Python, it would leave the counters at any moment, and count against a limit until then.
    A full collection is slow, so there is one only when the memory in use has changed.
    """

    def __init__(self, kind: DeviceKind) -> None:
        self._kind = kind
        self._kept = 0  # the bytes that were in use after the latest sweep

    def sweep(self) -> None:
        if self._kind.is_accelerator:
            if self._kind.allocated() not in (0, self._kept):
                gc.collect()
            self._kept = self._kind.allocated()

    def expect_garbage(self) -> None:
        """Note that something which was kept has been dropped, which the counters do not show."""
        self._kept = 0
