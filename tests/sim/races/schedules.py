"""A second opinion on a small program, with no clocks: it tries every order that a GPU may take.

A program is a list of commands, each a name and its arguments. The host takes them in turn. It puts
work on the streams' queues, which run at any pace. Two accesses race if both can be next.
"""

from collections import defaultdict

SIZE = 6
WHOLE = slice(None)
HOST = "host"


def access(block, part, is_write):
    return {(block, at) for at in range(SIZE)[part]}, is_write


class Queues:
    """Each entry is a list of accesses, and how far other queues must have got before it runs."""

    def __init__(self, program):
        self.entries = defaultdict(list)
        self._events, self._homes, self._recorded = {}, {}, defaultdict(set)
        self._pools, self._may_be = defaultdict(list), {}
        for name, *arguments in program:
            getattr(self, name)(*arguments)

    def _add(self, queue, *accesses, after=()):
        issued = {} if queue == HOST else {HOST: len(self.entries[HOST])}
        self.entries[queue].append((accesses, {**issued, **dict(after)}))

    def _end_of(self, stream):
        self._add(stream)  # a marker, which the stream reaches in its turn
        return {stream: len(self.entries[stream])}

    def _write_over(self, stream, freed):
        """The stream's next op may write each of those blocks, once the allocator allows it."""
        for block, ends in freed:
            queue = f"reuse {len(self.entries)}"
            self._add(queue, access(block, WHOLE, True), after=ends | self._end_of(stream))

    def _use(self, stream, block, part, is_write, *others):
        if is_write and range(SIZE)[part]:
            self._write_over(stream, self._may_be[block])
        self._add(stream, access(block, part, is_write), *others)

    def zeros(self, stream, block):
        self._homes[block], self._may_be[block] = stream, []
        self._write_over(stream, self._pools[stream])
        self._add(stream, access(block, WHOLE, True))

    def empty(self, stream, block):
        self._homes[block], self._may_be[block] = stream, [*self._pools[stream]]
        self._add(stream, access(block, WHOLE, False))  # the last use of the block's last tensor

    def touch(self, stream, block, part, is_write):
        if not is_write:  # the sum is a new tensor
            self._write_over(stream, self._pools[stream])
        self._use(stream, block, part, is_write)

    def copy(self, stream, block, part, is_download):
        self._use(stream, block, part, not is_download, access("pinned", part, is_download))

    def touch_on_host(self, part, is_write):
        self._add(HOST, access("pinned", part, is_write))

    def record(self, stream, event):
        self._events[event] = self._end_of(stream)

    def wait_event(self, stream, event):
        self._add(stream, after=self._events.get(event, {}))

    def wait_stream(self, stream, other):
        self._add(stream, after=self._end_of(other))

    def synchronize_event(self, event):
        self._add(HOST, after=self._events.get(event, {}))

    def synchronize_stream(self, stream):
        self._add(HOST, after=self._end_of(stream))

    def record_stream(self, stream, block):
        self._recorded[block].add(stream)

    def free(self, block):
        ends = {}
        for stream in {self._homes[block], *self._recorded[block]}:
            ends |= self._end_of(stream)
        self._pools[self._homes[block]].append((block, ends))


def clash(first, second):
    return any(a[0] & b[0] and (a[1] or b[1]) for a in first for b in second)


def has_race(program):
    entries = dict(Queues(program).entries)
    entries.setdefault(HOST, [])
    names = list(entries)
    waiting, seen = [(0,) * len(names)], set()
    while waiting:
        state = waiting.pop()
        done = dict(zip(names, state, strict=True))
        ready = {
            at: entry[0]
            for at, name in enumerate(names)
            for entry in entries[name][done[name] : done[name] + 1]
            if all(done[other] >= count for other, count in entry[1].items())
        }
        real = [at for at in ready if not str(names[at]).startswith("reuse")]  # those only may be
        if any(clash(ready[a], ready[b]) for a in real for b in ready if a != b):
            return True
        for at in real:
            if (following := (*state[:at], state[at] + 1, *state[at + 1 :])) not in seen:
                seen.add(following)
                waiting.append(following)
    return False
