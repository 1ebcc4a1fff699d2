"""The ledger: each rank's latest calls, in memory shared by the ranks and their driver.

A rank writes only its own page and anyone reads any page, even after its writer has died. Calls are
numbered by *channel*: a group's collectives, or one direction between two ranks under one tag. The
nth calls of a channel's members belong together. Counts restart with each *epoch*: one test, or one
Hypothesis example. No lock is shared: a writer publishes with a single word, written last.

A page also holds the latest *segment* of its rank's log of NCCL launches, where a rank that hangs
or dies leaves it to be read. Full segments are sent to the driver, so that none is ever lost.
"""

import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.collectives.calls import Call

_EPOCH, _RECORDS, _BYTES, _WAITING, _WILDCARDS, _OFF, _TIMED_WAITS, _FUTURES, _SPILLS = range(9)
_LOGGED = 9  # the number of the log's current segment, and its length
# What the program itself waits for, if not that call: DEVICE or DESTROY.
_GOAL = 10
DEVICE, DESTROY = 1 << 63, (1 << 63) + 1
# Channels go into a small hash table, which is quick to scan. Those that find no room near their
# place spill into a large one, which takes no memory until then.
_SLOTS = 2048
_PROBES = 16
_SPILL_SLOTS = 1 << 18
MOST_CHANNELS = _SPILL_SLOTS * 3 // 4  # that an epoch is sure to have room for
KEPT_RECORDS = 4096
_KEPT_BYTES = 1 << 20
# Three words a channel: its key; its count and its latest record's number; and its *run*, which is
# the position since which all its calls have had one digest, and the low half of that digest.
_TABLE = 16
_INDEX = _TABLE + 3 * _SLOTS  # three words a record: start, length, the channel's previous state
_SPILL_TABLE = _INDEX + 3 * KEPT_RECORDS
_SPILL_LIST = _SPILL_TABLE + 3 * _SPILL_SLOTS  # the slots of the large table that are in use
# Two words a call, at a place that follows from its channel and position: a seal of its digest, and
# its record's number. So a call is found at once, however far its rank has run ahead. A later call
# may take the place, and then the channel's records are searched.
_SHORTCUTS = _SPILL_LIST + MOST_CHANNELS
_SHORTCUT_SLOTS = 1 << 16
_WORDS = _SHORTCUTS + 2 * _SHORTCUT_SLOTS
_SEGMENT_BYTES = 1 << 16
_PAGE_BYTES = 8 * _WORDS + _KEPT_BYTES + _SEGMENT_BYTES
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
        """Unmap the ledger.

        The mapping holds a descriptor, and a traceback that someone keeps holds the pages.
        """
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

    def may_disagree(
        self, ranks: Sequence[int], channel: int, position: int, digest: int
    ) -> list[int]:
        pages = self._pages
        return [r for r in ranks if not pages[r].is_known_to_agree(channel, position, digest)]

    def call_at(self, rank: int, channel: int, position: int) -> Call | None:
        return self._pages[rank].call_at(channel, position)

    def has_made(self, rank: int, channel: int, position: int) -> bool:
        return self._pages[rank].count(channel) > position

    def has_forgotten(self, rank: int, channel: int, position: int) -> bool:
        """Whether ``rank`` made that call so long ago that its record has been overwritten."""
        page = self._pages[rank]
        was_made = page.count(channel) > position
        return was_made and not page.call_at(channel, position) and page.count(channel) > position


class Page:
    """One rank's part of the ledger. Every process has an object over the same memory."""

    def __init__(self, memory: memoryview) -> None:
        self._words = memory[: 8 * _WORDS].cast("Q")
        self._data = memory[8 * _WORDS : -_SEGMENT_BYTES]
        self._log = memory[-_SEGMENT_BYTES:]

    def release(self) -> None:
        self._words.release()
        self._data.release()
        self._log.release()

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

    @property
    def goal(self) -> int:
        return self._words[_GOAL]

    @property
    def has_timed_wait(self) -> bool:
        return bool(self._words[_TIMED_WAITS])

    @property
    def has_futures(self) -> bool:
        """Whether the rank took a call's future, whose callbacks may make calls or wake threads."""
        return bool(self._words[_FUTURES])

    def progress(self) -> tuple[int, ...]:
        """A value that changes whenever the rank communicates, or starts or stops waiting."""
        return tuple(self._words[:_TABLE])

    def channel(self, name_hash: int) -> int:
        return self._words[_EPOCH] << _HASH_BITS | name_hash & _HASH_MASK

    def count(self, channel: int) -> int:
        slot = self._slot(channel)
        return self._words[slot + 1] >> 32 if self._words[slot] == channel else 0

    def counts(self) -> dict[int, int]:
        epoch, words = self.epoch, self._words
        pairs = [*zip(words[_TABLE:_INDEX:3], words[_TABLE + 1 : _INDEX : 3], strict=True)]
        pairs += ((words[at], words[at + 1]) for at in words[_SPILL_LIST:][: words[_SPILLS]])
        return {key: state >> 32 for key, state in pairs if key >> _HASH_BITS == epoch}

    def find(self, channel: int, position: int) -> int:
        """The number of that call's record, or 0 if it is yet to come or no longer kept."""
        words, slot = self._words, self._slot(channel)
        if words[slot] != channel:
            return 0
        state = words[slot + 1]
        later = (state >> 32) - position - 1
        if not 0 <= later < KEPT_RECORDS:
            return 0
        at, label = _shortcut(channel, position)
        if (shortcut := words[at + 1]) >> 32 == label >> 32:
            state, later = shortcut, 0
        number = state & _LOW
        for _ in range(later):
            if not self._is_kept(number):
                return 0
            number = words[_index(number) + 2] & _LOW
        return number if self._is_kept(number) else 0

    def is_known_to_agree(self, channel: int, position: int, digest: int) -> bool:
        """Whether this rank is yet to make that call, or has made it with that digest."""
        words, slot = self._words, _TABLE + 3 * (channel % _SLOTS)
        if words[slot] != channel and words[slot := self._slot(channel)] != channel:
            return True
        if words[slot + 1] >> 32 <= position:
            return True
        if digest == 0:
            return False
        run = words[slot + 2]
        if run & _LOW == digest & _LOW and run >> 32 <= position:
            return True
        at, label = _shortcut(channel, position)
        return words[at] == label ^ digest

    def entry(self, number: int) -> Entry | None:
        at = _index(number)
        start, length, link = self._words[at : at + 3]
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

    def read_log(self, epoch: int, segment: int, offset: int) -> bytes:
        """What that segment of the log holds from ``offset`` on, if the page still has it."""
        words = self._words
        if words[_EPOCH] != epoch or (logged := words[_LOGGED]) >> 32 != segment:
            return b""
        data = bytes(self._log[offset : logged & _LOW])
        return data if words[_LOGGED] >> 32 == segment and words[_EPOCH] == epoch else b""

    def _is_kept(self, number: int) -> bool:
        return number > 0 and self._words[_RECORDS] - number < KEPT_RECORDS - 1

    def _slot(self, channel: int) -> int:
        """Where the channel is, or would go. Slots of earlier epochs count as free."""
        words, epoch = self._words, channel >> _HASH_BITS
        table, slots, index = _TABLE, _SLOTS, channel
        while True:
            slot = table + 3 * (index % slots)
            if (key := words[slot]) == channel or key >> _HASH_BITS != epoch:
                return slot
            index += 1
            if index == channel + _PROBES:
                table, slots = _SPILL_TABLE, _SPILL_SLOTS

    # Writing, for the page's own rank

    def begin_epoch(self, is_on: bool) -> None:
        words = self._words
        words[_WAITING] = words[_WILDCARDS] = words[_TIMED_WAITS] = 0
        words[_FUTURES] = words[_SPILLS] = words[_LOGGED] = words[_GOAL] = 0
        words[_OFF] = not is_on
        words[_EPOCH] = words[_EPOCH] % ((1 << (64 - _HASH_BITS)) - 1) + 1

    def turn_off(self) -> None:
        self._words[_OFF] = 1

    def append(self, channel: int, pickled: bytes, digest: int) -> tuple[int, int]:
        """Add a call. Returns the record's number and the call's position in its channel.

        If there is no room for it, the page turns off and the number is 0.
        """
        words, slot = self._words, self._slot(channel)
        is_new = words[slot] != channel
        state = 0 if is_new else words[slot + 1]
        data = channel.to_bytes(8, "big") + pickled
        spills = is_new and slot >= _SPILL_TABLE
        if (spills and words[_SPILLS] == MOST_CHANNELS) or len(data) > _KEPT_BYTES // 4:
            self.turn_off()
            return 0, 0
        if spills:
            words[_SPILL_LIST + words[_SPILLS]] = slot
            words[_SPILLS] += 1
        start = words[_BYTES]
        if start % _KEPT_BYTES + len(data) > _KEPT_BYTES:
            start += -start % _KEPT_BYTES
        words[_BYTES] = start + len(data)
        self._data[start % _KEPT_BYTES : start % _KEPT_BYTES + len(data)] = data
        number, position = words[_RECORDS] + 1, state >> 32
        at = _index(number)
        words[at], words[at + 1], words[at + 2] = start, len(data), state
        words[_RECORDS] = number
        at, label = _shortcut(channel, position)
        words[at], words[at + 1] = label ^ digest, label & ~_LOW | number
        if is_new or words[slot + 2] & _LOW != digest & _LOW:
            words[slot + 2] = position << 32 | digest & _LOW
        words[slot + 1] = (position + 1) << 32 | number
        words[slot] = channel
        return number, position

    def retract(self, channel: int, number: int) -> None:
        """Take back a channel's latest call, which never reached the backend."""
        self._words[self._slot(channel) + 1] = self._words[_index(number) + 2]

    def log(self, record: bytes) -> tuple[int, bytes] | None:
        """Add a record to the log.

        If that fills the segment, return its number and data, for the driver.
        """
        segment, length = divmod(self._words[_LOGGED], 1 << 32)
        if length + len(record) > _SEGMENT_BYTES:
            self._words[_LOGGED] = (segment + 1) << 32
            return segment, bytes(self._log[:length]) + record
        self._log[length : length + len(record)] = record
        self._words[_LOGGED] += len(record)
        return None

    def set_waiting(self, number: int) -> None:
        self._words[_WAITING] = number

    def set_goal(self, goal: int) -> None:
        self._words[_GOAL] = goal

    def add_timed_waits(self, change: int) -> None:
        self._words[_TIMED_WAITS] = max(0, self._words[_TIMED_WAITS] + change)

    def note_future(self) -> None:
        self._words[_FUTURES] = 1

    def add_wildcards(self, change: int) -> None:
        self._words[_WILDCARDS] = max(0, self._words[_WILDCARDS] + change)


def _shortcut(channel: int, position: int) -> tuple[int, int]:
    """The call's place, and a word that tells it from the others that may be there."""
    label = hash((channel, position)) % (1 << 64)  # of integers, so the same in every process
    return _SHORTCUTS + 2 * ((channel + position) % _SHORTCUT_SLOTS), label


def _index(number: int) -> int:
    return _INDEX + 3 * (number % KEPT_RECORDS)
