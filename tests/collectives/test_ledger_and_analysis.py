"""The ledger and the analysis of stuck ranks, as pure logic, each against a plain model."""

import collections
import itertools
import pickle

from hypothesis import given
from hypothesis import strategies as st

from harness.collectives import deadlocks, ledger
from harness.collectives.calls import Call

# Names that are 2,048 apart compete for one slot, and over 16 of them spill.
names = st.integers(0, 24).map(lambda n: 2048 * n + 7) | st.integers(0, 2)
steps = st.tuples(st.sampled_from(["append"] * 6 + ["retract", "epoch"]), names, st.integers(1, 2))


def new_page():
    page = ledger.private_page()
    page.begin_epoch(True)
    return page


def post(page, name, call, digest=1):
    return page.append(page.channel(name), pickle.dumps(call), digest)


@given(st.lists(steps, min_size=30, max_size=120))
def test_a_page_is_a_list_of_calls_for_each_channel(program):
    page, model = new_page(), collections.defaultdict(list)
    for tag, (action, name, digest) in enumerate(program):
        if action == "epoch":
            page.begin_epoch(True)
            model.clear()
            continue
        number, position = post(page, name, call := Call("barrier", (0,), None, tag=tag), digest)
        assert position == len(model[name])
        if action == "retract":
            page.retract(page.channel(name), number)
        else:
            model[name].append((call, digest))
    assert page.counts() == {page.channel(name): len(calls) for name, calls in model.items()}
    for name, calls in model.items():
        channel = page.channel(name)
        assert page.call_at(channel, len(calls)) is None
        assert page.is_known_to_agree(channel, len(calls), 1)
        for position, (call, digest) in enumerate(calls):
            assert page.call_at(channel, position) == call
            assert not page.is_known_to_agree(channel, position, 3 - digest)


def test_an_overwritten_call_is_forgotten_and_never_mistaken_for_another():
    page = new_page()
    for tag in range(total := ledger.KEPT_RECORDS + 50):
        post(page, 1, Call("barrier", (0,), None, tag=tag))
    channel = page.channel(1)
    assert ledger.Peers([page]).has_forgotten(0, channel, 49)
    assert [page.call_at(channel, at).tag for at in (60, total - 1)] == [60, total - 1]


def test_a_forgotten_call_can_still_be_shown_to_agree():
    page, call = new_page(), Call("barrier", (0,), None)
    for position in range(2 * ledger.KEPT_RECORDS):
        post(page, 1, call, digest=1 + position)
    channel = page.channel(1)
    assert page.call_at(channel, 7) is None
    assert [page.is_known_to_agree(channel, 7, digest) for digest in (7, 8)] == [False, True]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=4))
def test_a_rank_needs_those_that_are_furthest_behind(counts):
    pages, call = [new_page() for _ in counts], Call("barrier", (*range(len(counts)),), None)
    for page, count in zip(pages, counts, strict=True):
        for _ in range(count):
            post(page, 1, call)
    behind = {rank for rank, count in enumerate(counts) if count == min(counts)}
    for rank in range(len(counts)):
        absent = [need.absent for need in deadlocks.unanswered(pages, rank)]
        assert absent == ([] if rank in behind else [behind])


RANKS = range(5)
needs = st.builds(
    deadlocks.Need, st.just(None), st.frozensets(st.sampled_from(RANKS), max_size=2), st.booleans()
)


def can_finish(rank, waits, ended):
    """By brute force: some order lets each rank up to this one have a need met."""
    running = {*RANKS} - waits.keys() - ended
    for order in itertools.permutations(waits):
        free = set(running)
        for each in order:
            if not any(
                n.absent <= free or (n.any_will_do and n.absent & free) for n in waits[each]
            ):
                break
            free.add(each)
        if rank in free:
            return True
    return False


@given(
    st.dictionaries(st.sampled_from(RANKS), st.lists(needs, min_size=1, max_size=2), min_size=2),
    st.sets(st.sampled_from(RANKS)),
)
def test_a_rank_is_stuck_exactly_when_no_schedule_frees_it(waits, gone):
    ended = gone - waits.keys()
    stuck = deadlocks.stuck_ranks(waits, ended)
    assert {*stuck} == {rank for rank in waits if not can_finish(rank, waits, ended)}
