"""Installing the model, and what it does when a test ends."""

from harness.sim.races import (
    arrays,
    backward,
    collectives,
    ddp_casts,
    fsdp_offload,
    futures,
    history,
    landing,
    locks,
    pinned,
    threads,
    tracking,
)


def install() -> None:
    for part in (tracking, threads, locks, pinned, landing, arrays, collectives, futures, backward):
        part.install()
    for exemption in (ddp_casts, fsdp_offload):
        exemption.install()


def reset() -> None:
    """Between tests: all work has ended, and this thread is back on the default streams."""
    tracking.start_afresh()
    tracking.here.thread.streams = tracking.DEFAULT_STREAMS
    history.reset()
    futures.reset()
    arrays.reset()
