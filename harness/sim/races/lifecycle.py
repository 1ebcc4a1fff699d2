"""Installing the model, and what it does when a test ends."""

from harness.sim.races import backward, collectives, futures, history, pinned, threads, tracking


def install() -> None:
    for part in (tracking, threads, pinned, collectives, futures, backward):
        part.install()


def reset() -> None:
    """Between tests: all work has ended, and this thread is back on the default streams."""
    tracking.start_afresh()
    tracking.here.thread.streams = tracking.DEFAULT_STREAMS
    history.reset()
    futures.reset()
