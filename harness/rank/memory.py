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
