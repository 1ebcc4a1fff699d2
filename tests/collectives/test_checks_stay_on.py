"""The checks work, or a warning says that they did not."""

import contextlib
import pickle
import unittest
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.collectives import ledger
from harness.collectives.calls import Call


def reduce_a_column():
    dist.all_reduce(torch.ones(2, 2)[:, 0])


def suppressed(world):
    with contextlib.suppress(Exception):
        reduce_a_column()


def expected_once_and_dropped_once(world):
    suppressed(world)
    with pytest.raises(harness.CollectiveHazard):
        reduce_a_column()


def dropped_inside_raises(world):
    with pytest.raises(ZeroDivisionError):
        suppressed(world) or 1 / 0


def dropped_with_the_warnings_off(world):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        suppressed(world)


@pytest.mark.parametrize(
    "program",
    [
        suppressed,
        expected_once_and_dropped_once,
        dropped_inside_raises,
        dropped_with_the_warnings_off,
    ],
)
def test_a_dropped_hazard_warns(program):
    with pytest.warns(harness.CollectiveWarning, match="caught.*non-contiguous") as caught:
        harness.run(program)
    assert [each.filename for each in caught] == [__file__]


def test_an_expected_or_fatal_hazard_does_not_warn():
    def wrapped():
        try:
            reduce_a_column()
        except harness.CollectiveHazard as error:
            raise ValueError from error

    def expect(world):
        with pytest.raises(harness.CollectiveHazard):
            reduce_a_column()
        with unittest.TestCase().assertRaisesRegex(harness.CollectiveHazard, "contiguous"):
            reduce_a_column()
        unittest.TestCase().assertRaises(harness.HarnessError, reduce_a_column)
        with pytest.raises(ValueError):
            wrapped()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        harness.run(expect)
        with pytest.raises(harness.CollectiveHazard):
            harness.run(lambda world: reduce_a_column())
    assert not caught


def test_the_warning_as_an_error_fails_the_test_and_hides_no_other_failure(suite):
    source = """
        import contextlib
        pytestmark = pytest.mark.ranks(2)
        def column(): dist.all_reduce(torch.ones(2, 2)[:, 0])
        def drop():
            with contextlib.suppress(Exception): column()
        @pytest.fixture
        def drops_late(world):
            yield
            drop()

        def test_drops(world): drop()
        def test_fixture(world, drops_late): pass
        def test_skips(world):
            try: column()
            except Exception: pytest.skip("no backend for that")
        def test_fails(world): drop(); 1 / 0
        def test_next(world): dist.barrier()
    """
    result = suite(source, "-W", "error::harness.HarnessWarning")
    result.assert_outcomes(passed=2, failed=3, errors=1)
    result.stdout.fnmatch_lines_random(
        [
            "FAILED *test_drops* - *CollectiveWarning*",
            "FAILED *test_skips* - *CollectiveWarning*",
            "FAILED *test_fails* - ZeroDivisionError*",
            "ERROR *test_fixture* - *CollectiveWarning*",
        ]
    )


@pytest.mark.thorough
def test_thousands_of_channels_leave_the_checks_on():
    def exchange(world, fixed):
        call = dist.irecv if world.rank else dist.isend
        if world.rank:
            world.gather(None)  # so that rank 0 is ahead by more calls than the ledger keeps
        works = [call(torch.ones(1), 1 - world.rank, tag=tag) for tag in range(4500)]
        if not world.rank:
            world.gather(None)
        for work in works:
            work.wait()
        dist.all_reduce(torch.ones(1, dtype=None if fixed or world.rank else torch.int32))

    harness.run(exchange, True)
    with pytest.raises(harness.CollectiveMismatch, match="dtype"):
        harness.run(exchange, False)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 2)), min_size=30, max_size=120))
def test_a_page_counts_and_compares_channels_that_all_collide(calls):
    page, data = ledger.private_page(), pickle.dumps(Call("barrier", (0,), None))
    for epoch in (calls, calls[::-2]):
        page.begin_epoch(True)
        digests = {}
        for name, digest in epoch:
            page.append(channel := page.channel(name << 20), data, digest)
            digests.setdefault(channel, []).append(digest)
        assert page.counts() == {channel: len(made) for channel, made in digests.items()}
        for channel, made in digests.items():
            for position, digest in enumerate(made):
                assert not page.is_known_to_agree(channel, position, 3 - digest)
                agrees = page.is_known_to_agree(channel, position, digest)
                assert agrees or len(set(made[position:])) > 1


def run_out_of_room(world):
    ledger.MOST_CHANNELS = 0
    call = dist.recv if world.rank else dist.send
    for tag in range(2100):
        call(torch.ones(1), 1 - world.rank, tag=tag)


def fall_far_behind(world):
    early = None if world.rank else dist.isend(torch.ones(1), 1)
    alone = [dist.new_group([rank]) for rank in range(2)][world.rank]
    for _ in range(0 if world.rank else ledger.KEPT_RECORDS):
        dist.barrier(alone)
    dist.barrier()
    (early or dist.irecv(torch.ones(1, dtype=torch.int32), 0)).wait()


def renumber(world):
    dist.init_process_group("gloo", rank=1 - world.rank, world_size=2, store=shared_store(world))
    dist.barrier()


def make_a_group_by_hand(world):
    store = shared_store(world)
    group = dist.ProcessGroup(store, world.rank, 2)
    backend = dist.ProcessGroupGloo(store, world.rank, 2)
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(world.device, group.BackendType.GLOO, backend)
    group.allreduce([torch.ones(1)]).wait()
    world.gather(None)


def shared_store(world):
    return next(dist.rendezvous("env://"))[0]


@pytest.mark.parametrize(
    ("program", "options", "reason"),
    [
        (run_out_of_room, {"fresh": True}, "no room"),
        (fall_far_behind, {}, "not compared"),
        (renumber, {"init": False}, "numbers the ranks in its own way"),
        (make_a_group_by_hand, {"init": False}, "made by hand"),
    ],
)
def test_calls_that_go_unchecked_warn(program, options, reason):
    with pytest.warns(harness.CollectiveWarning, match=f"{reason}.*verify=False"):
        harness.run(program, **options)


def test_turning_the_checks_off_silences_that():
    assert harness.run(renumber, init=False, verify=False) == [None, None]


def test_a_fake_group_leaves_the_real_ones_checked():
    def reduce(world):
        import torch.testing._internal.distributed.fake_pg

        dist.all_reduce(torch.ones(1 + world.rank), group=dist.new_group(backend="fake"))
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if world.rank else None))

    with pytest.raises(harness.CollectiveMismatch, match="dtype"):
        harness.run(reduce, fresh=True)


@pytest.mark.ranks(2, verify=True)
def test_any_kind_of_integer_is_a_rank(world):
    both, x = np.arange(2), torch.ones(1, device=world.device)
    mixed = list(both) if world.rank else [0, 1]
    groups = [dist.new_group(ranks) for ranks in (list(both), both, mixed, iter(range(2)))]
    groups += world.group(both), world.mesh(np.int64(2), np.int32(-1)).get_group(0)
    with world.collectives() as log:
        for group in groups:
            (dist.recv if world.rank else dist.send)(x, both[1 - world.rank], group)
            dist.broadcast(x, both[1], group)
    assert {type(rank) for call in log for rank in call.ranks} == {int}
    assert world.group(both[:1]) is world.group([0])
    assert world.gather(1, dst=both[0]) == ([] if world.rank else [1, 1])
