"""The memory that unfinished calls use, and which of those calls a new one must come after."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from harness._util import regions

Span = tuple[int, int]  # the first address, and the one after the last
Use = tuple[Span, bool]  # and whether the call writes there
_FIRST_PRUNING = 64


def uses_of(read: Iterable[Tensor], written: Iterable[Tensor]) -> list[Use]:
    pairs = [*((each, False) for each in read), *((each, True) for each in written)]
    return [(_span(tensor), is_write) for tensor, is_write in pairs if _has_span(tensor)]


def _has_span(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0


def _span(tensor: Tensor) -> Span:
    start = tensor.data_ptr()
    return start, start + regions.span((tensor.shape, tensor.stride(), 0, tensor.dtype))[1]


class _Call(Protocol):
    @property
    def uses(self) -> list[Use]: ...

    def has_ended(self) -> bool: ...


Call = TypeVar("Call", bound=_Call)


class Index(Generic[Call]):
    """Calls by the addresses that they use, so that a new call need not look at all."""

    def __init__(self) -> None:
        self._writers: dict[Span, Call] = {}  # the latest, which ends after the earlier ones
        self._readers: dict[Span, list[Call]] = {}  # since that write
        self._spans: list[Span] = []  # sorted
        self._longest = 0
        self._until_pruning = _FIRST_PRUNING

    def add(self, call: Call) -> None:
        for span, is_write in call.uses:
            if span not in self._readers:
                bisect.insort(self._spans, span)
                self._longest = max(self._longest, span[1] - span[0])
            if is_write:
                self._writers[span], self._readers[span] = call, []
            else:
                self._readers.setdefault(span, []).append(call)
        self._until_pruning -= 1
        if not self._until_pruning:
            self._prune()

    def users(self, uses: list[Use]) -> list[Call]:
        """The calls that must end before one with these uses may start. Some may have."""
        return [*dict.fromkeys(call for use in uses for call in self._users(*use))]

    def _users(self, span: Span, is_write: bool) -> Iterator[Call]:
        start, end = span
        first = bisect.bisect_right(self._spans, (start - self._longest,))
        for other in self._spans[first : bisect.bisect_left(self._spans, (end,))]:
            if other[1] > start:
                if other in self._writers:
                    yield self._writers[other]
                if is_write:
                    yield from self._readers[other]

    def _prune(self) -> None:
        self._writers = {span: call for span, call in self._writers.items() if not call.has_ended()}
        self._readers = {
            span: left
            for span, calls in self._readers.items()
            if (left := [call for call in calls if not call.has_ended()]) or span in self._writers
        }
        self._spans = sorted(self._readers)
        self._longest = max((end - start for start, end in self._spans), default=0)
        self._until_pruning = _FIRST_PRUNING + sum(1 + len(each) for each in self._readers.values())
