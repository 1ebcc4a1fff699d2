"""The ledger: each rank's latest calls, in memory shared by the ranks and their driver.

A rank writes only its own page and anyone reads any page, even after its writer has died. Calls are
numbered by *channel*: a group's collectives, or one direction between two ranks under one tag. The
nth calls of a channel's members belong together. Counts restart with each *epoch*: one test, or one
Hypothesis example. No lock is shared: a writer publishes with a single word, written last.
"""

import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.collectives.calls import Call

_EPOCH, _RECORDS, _BYTES, _WAITING, _WILDCARDS, _OFF = range(6)
_CHANNELS = 2048  # in one epoch
_KEPT_RECORDS = 4096
_KEPT_BYTES = 1 << 20
_TABLE = 8  # two words a channel: its key, then its count and its latest record's number
_INDEX = _TABLE + 2 * _CHANNELS  # four words a record: position, length, digest, previous record
_WORDS = _INDEX + 4 * _KEPT_RECORDS
_PAGE_BYTES = 8 * _WORDS + _KEPT_BYTES
_HASH_BITS = 44
_HASH_MASK = (1 << _HASH_BITS) - 1
_LOW = (1 << 32) - 1


class Entry(NamedTuple):
    channel: int
    position: int  # in the channel, from 0
    call: Call


def create(world_size: int) -> int:
    """A descriptor for a ledger. Its file has no name, and takes memory only as it is written."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("harness-ledger")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, world_size * _PAGE_BYTES)
    return descriptor


class Ledger:
    """One page for each rank. The descriptor may be closed afterwards."""

    def __init__(self, descriptor: int) -> None:
        self._mapping = mmap.mmap(descriptor, 0)
        with memoryview(self._mapping) as whole:
            starts = range(0, len(whole), _PAGE_BYTES)
            self.pages = [Page(whole[at : at + _PAGE_BYTES]) for at in starts]

    def close(self) -> None:
        """The mapping holds a descriptor, and a traceback that someone keeps holds the pages."""
        for page in self.pages:
            page.release()
        with contextlib.suppress(BufferError):  # a read that was interrupted still has a view
            self._mapping.close()


def private_page() -> "Page":
    return Page(memoryview(mmap.mmap(-1, _PAGE_BYTES, flags=mmap.MAP_PRIVATE)))


class Peers:
    """What a rank reads of the other ranks' pages."""

    def __init__(self, pages: "Sequence[Page]") -> None:
        self._pages = pages

    def doubtful(self, ranks: Sequence[int], channel: int, position: int, digest: int) -> list[int]:
        pages = self._pages
        return [r for r in ranks if not pages[r].is_known_to_agree(channel, position, digest)]

    def call_at(self, rank: int, channel: int, position: int) -> Call | None:
        return self._pages[rank].call_at(channel, position)


class Page:
    def __init__(self, memory: memoryview) -> None:
        self._words = memory[: 8 * _WORDS].cast("Q")
        self._data = memory[8 * _WORDS :]

    def release(self) -> None:
        self._words.release()
        self._data.release()

    # Reading

    @property
    def epoch(self) -> int:
        return self._words[_EPOCH]

    @property
    def is_on(self) -> bool:
        """Whether this page holds all of its rank's calls in this epoch."""
        return bool(self._words[_EPOCH]) and not self._words[_OFF]

    @property
    def has_wildcard(self) -> bool:
        """Whether a recv from any source is outstanding."""
        return bool(self._words[_WILDCARDS])

    @property
    def is_waiting(self) -> bool:
        return bool(self._words[_WAITING])

    def progress(self) -> tuple[int, ...]:
        """Changes whenever the rank communicates, or starts or stops waiting."""
        return tuple(self._words[:_TABLE])

    def channel(self, name_hash: int) -> int:
        return self._words[_EPOCH] << _HASH_BITS | name_hash & _HASH_MASK

    def count(self, channel: int) -> int:
        slot = self._slot(channel)
        return self._words[slot + 1] >> 32 if self._words[slot] == channel else 0

    def counts(self) -> dict[int, int]:
        epoch, table = self.epoch, self._words[_TABLE:_INDEX].tolist()
        pairs = zip(table[::2], table[1::2], strict=True)
        return {key: state >> 32 for key, state in pairs if key >> _HASH_BITS == epoch}

    def find(self, channel: int, position: int) -> int:
        """The number of that call's record, or 0 if it is yet to come or no longer kept."""
        words, slot = self._words, self._slot(channel)
        if words[slot] != channel:
            return 0
        state = words[slot + 1]
        later = (state >> 32) - position - 1
        if later < 0:
            return 0
        number = state & _LOW
        for _ in range(later):
            if not self._is_kept(number):
                return 0
            number = words[_index(number) + 3] & _LOW
        return number if self._is_kept(number) else 0

    def is_known_to_agree(self, channel: int, position: int, digest: int) -> bool:
        """Whether this rank is yet to make that call, or has just made it with that digest."""
        words, slot = self._words, _TABLE + 2 * (channel % _CHANNELS)
        if words[slot] != channel and words[slot := self._slot(channel)] != channel:
            return True
        state = words[slot + 1]
        if state >> 32 != position + 1:
            return state >> 32 <= position
        return digest != 0 and words[_INDEX + 4 * ((state & _LOW) % _KEPT_RECORDS) + 2] == digest

    def entry(self, number: int) -> Entry | None:
        at = _index(number)
        start, length, _, link = self._words[at : at + 4]
        offset = start % _KEPT_BYTES
        data = bytes(self._data[offset : offset + length])
        if not self._is_kept(number) or self._words[_BYTES] - start > _KEPT_BYTES:
            return None
        return Entry(int.from_bytes(data[:8], "big"), link >> 32, pickle.loads(data[8:]))

    def call_at(self, channel: int, position: int) -> Call | None:
        entry = self.entry(self.find(channel, position))
        return entry and entry.call

    def awaited(self) -> Entry | None:
        return self.entry(self._words[_WAITING])

    def latest(self) -> Iterator[Entry]:
        """This epoch's calls, newest first."""
        for number in range(self._words[_RECORDS], 0, -1):
            entry = self.entry(number)
            if entry is None or entry.channel >> _HASH_BITS != self.epoch:
                return
            yield entry

    def _is_kept(self, number: int) -> bool:
        return number > 0 and self._words[_RECORDS] - number < _KEPT_RECORDS - 1

    def _slot(self, channel: int) -> int:
        """Where the channel is, or would go. Slots of earlier epochs count as free."""
        words, epoch = self._words, channel >> _HASH_BITS
        index = channel % _CHANNELS
        while (key := words[_TABLE + 2 * index]) != channel and key >> _HASH_BITS == epoch:
            index = (index + 1) % _CHANNELS
        return _TABLE + 2 * index

    # Writing, for the page's own rank

    def begin_epoch(self, is_on: bool) -> None:
        words = self._words
        words[_WAITING] = words[_WILDCARDS] = 0
        words[_OFF] = not is_on
        words[_EPOCH] = words[_EPOCH] % ((1 << (64 - _HASH_BITS)) - 1) + 1
        self._channels_used = 0

    def turn_off(self) -> None:
        self._words[_OFF] = 1

    def append(self, channel: int, pickled: bytes, digest: int) -> tuple[int, int]:
        """Returns the record's number and the call's position in its channel."""
        words, slot = self._words, self._slot(channel)
        is_new = words[slot] != channel
        state = 0 if is_new else words[slot + 1]
        data = channel.to_bytes(8, "big") + pickled
        if is_new:
            self._channels_used += 1
        if self._channels_used > _CHANNELS * 3 // 4 or len(data) > _KEPT_BYTES // 4:
            self.turn_off()
            return 0, 0
        start = words[_BYTES]
        if start % _KEPT_BYTES + len(data) > _KEPT_BYTES:
            start += -start % _KEPT_BYTES
        words[_BYTES] = start + len(data)
        self._data[start % _KEPT_BYTES : start % _KEPT_BYTES + len(data)] = data
        number, position = words[_RECORDS] + 1, state >> 32
        at = _index(number)
        words[at], words[at + 1], words[at + 2], words[at + 3] = start, len(data), digest, state
        words[_RECORDS] = number
        words[slot + 1] = (position + 1) << 32 | number
        words[slot] = channel
        return number, position

    def retract(self, channel: int, number: int) -> None:
        """Take back a channel's latest call, which never reached the backend."""
        self._words[self._slot(channel) + 1] = self._words[_index(number) + 3]

    def set_waiting(self, number: int) -> None:
        self._words[_WAITING] = number

    def add_wildcards(self, change: int) -> None:
        self._words[_WILDCARDS] = max(0, self._words[_WILDCARDS] + change)


def _index(number: int) -> int:
    return _INDEX + 4 * (number % _KEPT_RECORDS)
