"""The replay of launches, against a search through every schedule that NCCL could choose."""

import pickle

from hypothesis import given
from hypothesis import strategies as st

from harness.collectives import launches
from harness.collectives.calls import RECV, SEND, Call
from harness.collectives.launches import Kind, Launch, Part
from harness.collectives.replay import Replay

RANKS = (0, 1, 2)
CALLS = st.tuples(st.integers(0, 1), st.none() | st.permutations(RANKS).map(lambda r: r[:2]))


@st.composite
def programs(draw):
    """Each rank's launches. Every call has all its sides, but in any order and any batches."""
    sides = {rank: [] for rank in RANKS}
    for number, (communicator, ends) in enumerate(draw(st.lists(CALLS, min_size=1, max_size=5))):
        for rank in ends or RANKS:
            call = Call("all_reduce", RANKS, None, nbytes=4)
            if ends:
                name, peer = (SEND, ends[1]) if rank == ends[0] else (RECV, ends[0])
                call = call._replace(name=name, peer=peer)
            part = Part((number,), len(ends or RANKS), not ends, pickle.dumps(call))
            sides[rank].append((communicator, part))
    program = {rank: [] for rank in RANKS}
    for rank, own in program.items():
        for queue, part in draw(st.just(sides[rank]) | st.permutations(sides[rank])):
            if own and own[-1].queue == queue and draw(st.booleans()):
                own[-1] = own[-1]._replace(kind=int(Kind.BATCH), parts=(*own[-1].parts, part))
                continue
            count = draw(st.integers(0, sum(each.queue != queue for each in own)))
            after = ((1 - queue, count),) if count else ()
            own.append(Launch(int(Kind.SINGLE), 0, queue, (queue,), after, (part,), True))
    return program


def outcomes(program, is_buffered):
    """Whether all launches end, for each way of running until nothing more can."""
    everything = {(r, i): launch for r, own in program.items() for i, launch in enumerate(own)}

    def may_start(rank, index, ended):
        launch, before = everything[rank, index], list(enumerate(program[rank][:index]))
        needed = [i for i, each in before if each.queue == launch.queue]
        for queue, count in launch.after:
            needed += [i for i, each in before if each.queue == queue][:count]
        return all((rank, i) in ended for i in needed)

    def may_end(key, started):
        needed = {
            part.meeting
            for part in everything[key].parts
            if not (is_buffered and part.call.name == SEND)
        }
        others = (everything[other] for other in everything.keys() - started)
        return not any(part.meeting in needed for launch in others for part in launch.parts)

    results, seen, states = set(), set(), [(frozenset(), frozenset())]
    while states:
        started, ended = states.pop()
        steps = {
            (started | {k}, ended) for k in everything.keys() - started if may_start(*k, ended)
        }
        steps |= {(started, ended | {k}) for k in started - ended if may_end(k, started)}
        if not steps:
            results.add(len(ended) == len(everything))
        states += steps - seen
        seen |= steps
    return results


@given(programs(), st.data())
def test_the_verdict_is_that_of_every_schedule(program, data):
    logs = {r: b"".join(map(launches.encode, own)) for r, own in program.items()}
    logs = {rank: iter(launches.decode(log)) for rank, log in logs.items()}
    replay = Replay()
    for rank in data.draw(st.permutations([r for r, own in program.items() for _ in own])):
        replay.add(rank, next(logs[rank]))
        is_hopeless = bool(replay.cycle(looks_ahead=True))
        assert not is_hopeless or outcomes(program, is_buffered=False) == {False}
    cycle = replay.cycle()
    assert outcomes(program, is_buffered=False) == {not cycle}
    assert bool(replay.backlog) == bool(cycle)
    if cycle and all(wait.is_certain for wait in cycle):
        assert outcomes(program, is_buffered=True) == {False}
    while cycle := replay.cycle():
        replay.let_through(cycle)
    assert replay.backlog == 0
