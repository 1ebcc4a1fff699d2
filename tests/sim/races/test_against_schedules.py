"""The model's verdict on drawn programs is that of a search over their schedules."""

import collections
import random

import pytest
import torch
from schedules import SIZE, has_race
from torch import cuda

import harness

PARTS = [slice(*each) for each in [(0, 6), (0, 3), (3, 6), (2, 4), (0, 6, 2), (1, 6, 2), (1, 1)]]


def draw_program(rng):
    """Work stays on one stream for a while, and a change of stream often has some wait."""
    program, live, stream = [], [], 0
    for fresh in range(rng.randint(4, 16)):
        part, flag, event = rng.choice(PARTS), rng.random() < 0.5, rng.randrange(2)
        if rng.random() < 0.45:
            before, stream = stream, rng.randrange(3)
            program += rng.choice(
                [
                    [],
                    [("wait_stream", stream, before)],
                    [("wait_stream", stream, rng.randrange(3))],
                    [("record", before, event), ("wait_event", stream, event)],
                    [("record", before, event)],
                    [("wait_event", stream, event)],
                    [("synchronize_event", event)],
                    [("synchronize_stream", before)],
                ]
            )
        block = rng.choice(live) if live else None
        commands = [(rng.choice(["zeros", "empty"]), stream, fresh)]
        if live:
            commands += [("touch", stream, block, part, flag)] * 4 + [("free", block)] * 2
            commands += [("copy", stream, block, part, flag)] * 2 + [("touch_on_host", part, flag)]
            commands += [("record_stream", stream, block)]
        program.append(command := rng.choice(commands))
        if command[0] == "free":
            live.remove(block)
        elif command[0] in ("zeros", "empty"):
            live.append(fresh)
    return program


class OnSimcuda:
    def __init__(self):
        self.streams = [cuda.default_stream(), cuda.Stream(), cuda.Stream()]
        self.events = [cuda.Event(), cuda.Event()]
        self.tensors, self.pinned = {}, torch.zeros(SIZE, pin_memory=True)
        for stream in range(3):
            self.zeros(stream, ("scratch", stream))
        cuda.synchronize()

    def zeros(self, stream, block):
        with self.streams[stream]:
            self.tensors[block] = torch.zeros(SIZE, device="cuda")

    def empty(self, stream, block):
        with self.streams[stream]:
            self.tensors["scratch", stream].zero_()  # so that the stream is busy
            self.tensors[block] = torch.empty(SIZE, device="cuda")

    def touch(self, stream, block, part, is_write):
        with self.streams[stream]:
            self.tensors[block][part].zero_() if is_write else self.tensors[block][part].sum()

    def copy(self, stream, block, part, is_download):
        ends = [self.tensors[block][part], self.pinned[part]]
        if part.step:  # or it would go through a temporary
            ends = [end.unbind() for end in ends]
        source, target = ends if is_download else ends[::-1]
        with self.streams[stream]:
            for each, into in zip(source, target, strict=True) if part.step else [(source, target)]:
                into.view(-1).copy_(each.view(-1), non_blocking=True)

    def touch_on_host(self, part, is_write):
        self.pinned[part].zero_() if is_write else self.pinned[part].sum()

    def record(self, stream, event):
        self.events[event].record(self.streams[stream])

    def wait_event(self, stream, event):
        self.streams[stream].wait_event(self.events[event])

    def wait_stream(self, stream, other):
        self.streams[stream].wait_stream(self.streams[other])

    def synchronize_event(self, event):
        self.events[event].synchronize()

    def synchronize_stream(self, stream):
        self.streams[stream].synchronize()

    def record_stream(self, stream, block):
        self.tensors[block].record_stream(self.streams[stream])

    def free(self, block):
        del self.tensors[block]


def first_race(program):
    """The number of commands up to it, and its rule."""
    machine = OnSimcuda()
    try:
        for count, (name, *arguments) in enumerate(program, 1):  # noqa: B007
            getattr(machine, name)(*arguments)
    except harness.StreamRace as race:
        with pytest.raises(harness.StreamRace):
            raise
        return count, str(race).split("'")[-2]
    finally:
        cuda.synchronize()
    return None, "none"


@pytest.mark.parametrize("programs", [600, pytest.param(30_000, marks=pytest.mark.thorough)])
@pytest.mark.ranks(1, device="simcuda", timeout=1200)
def test_a_race_is_raised_at_the_first_command_that_allows_one(world, programs):
    verdicts = collections.Counter()
    for seed in range(programs):
        program = draw_program(random.Random(seed))
        count, rule = first_race(program)
        if count is not None:
            assert has_race(program[:count]), f"a false alarm for seed {seed}: {program[:count]}"
            program = program[: count - 1]
        assert not has_race(program), f"a missed race for seed {seed}: {program}"
        verdicts[rule] += 1
    print(dict(verdicts))
    for rule in ("none", "stream-race", "host-race", "early-free"):
        assert verdicts[rule] > programs / 100
