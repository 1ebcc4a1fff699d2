"""Which streams were current when each of autograd's nodes was made, by the node's number."""

import bisect
import threading

import torch

from harness.sim.machine.state import Streams

_MOST_CHANGES = 2**13


class _History(threading.local):
    """This thread's current streams, from the number of an autograd node onwards."""

    def __init__(self) -> None:
        self.numbers: list[int] = [0]
        self.streams: list[Streams] = [{}]


_history = _History()


def at(number: int) -> Streams:
    return _history.streams[max(0, bisect.bisect_right(_history.numbers, number) - 1)]


def has_side_streams() -> bool:
    return any(_history.streams)


def note(streams: Streams) -> None:
    """Note that these streams are current. It lasts only if a node is made meanwhile."""
    numbers, known, number = _history.numbers, _history.streams, torch.autograd._get_sequence_nr()
    if numbers[-1] == number:
        del numbers[-1], known[-1]
    if not known or known[-1] != streams:
        numbers.append(number)
        known.append(streams)
    if len(numbers) > _MOST_CHANGES:
        del numbers[: _MOST_CHANGES // 2], known[: _MOST_CHANGES // 2]


def reset() -> None:
    _history.numbers, _history.streams = [0], [{}]
