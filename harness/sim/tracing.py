"""Writing what happens on the simulated devices to the log of a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

from harness.sim import machine, usage
from harness.tracing.logs import Log
from harness.tracing.records import Allocated, now


@contextlib.contextmanager
def recording(log: Log) -> Iterator[None]:
    def count(used: usage.Usage) -> None:
        log.write(Allocated(now(), f"{machine.TYPE}:{used.index}", used.allocated))

    for used in tuple(usage.by_device.values()):
        if used.allocated:
            count(used)
    subscriptions: list[tuple[list[Any], object]] = [
        (usage.observers, count),
        (usage.refusal_observers, log.mark),
        (machine.fault_observers, log.mark),
    ]
    for observers, observer in subscriptions:
        observers.append(observer)
    try:
        yield
    finally:
        for observers, observer in subscriptions:
            observers.remove(observer)
