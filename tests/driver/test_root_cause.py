"""The choice of the one error to report, as pure logic."""

from hypothesis import given
from hypothesis import strategies as st

from harness.driver.outcomes import Outcome, root_cause
from harness.errors import PeerLeft, RankCrash, RankTimeout, Severity
from harness.wire import failures

ERRORS = {"fails": ValueError, "expected": KeyError, "skips": StopIteration, "lost": PeerLeft}
SEVERITIES = {
    KeyError: Severity.EXPECTED,
    StopIteration: Severity.EARLY_EXIT,
    PeerLeft: Severity.EARLY_EXIT,
}
fates = st.lists(st.sampled_from([*ERRORS, "returns", "dies"]), min_size=1, max_size=6)


def choose(ends, diagnosis=None):
    outcomes = [Outcome(rank) for rank in range(len(ends))]
    for outcome, fate in zip(outcomes, ends, strict=True):
        if fate == "dies":
            outcome.death = "was killed"
        elif fate != "returns":
            outcome.record(failures.capture(ERRORS[fate](outcome.rank)))
    return root_cause(
        outcomes,
        diagnosis,
        lambda error: SEVERITIES.get(type(error), Severity.FAILURE),
        peers_already_lost=False,
    )


@given(fates)
def test_the_heaviest_kind_wins_and_of_those_the_lowest_rank(ends):
    error = choose(ends)
    heaviest = min(ends, key=["dies", "fails", "expected", "skips", "lost", "returns"].index)
    if heaviest == "returns":
        assert error is None
    elif heaviest == "dies":
        assert isinstance(error, RankCrash)
    else:
        assert (type(error), error.args) == (ERRORS[heaviest], (ends.index(heaviest),))


@given(fates)
def test_only_a_real_failure_outweighs_the_drivers_finding(ends):
    timeout = RankTimeout("slow")
    error = choose(ends, timeout)
    if {"fails", "dies"} & {*ends}:
        assert "Also RankTimeout: slow" in error.__notes__
    else:
        assert error is timeout


@given(fates)
def test_no_other_real_failure_goes_unmentioned(ends):
    error = choose(["fails", *ends, "fails"])
    notes = "\n".join(error.__notes__)
    failing = [rank for rank, fate in enumerate(["fails", *ends, "fails"]) if fate == "fails"]
    for rank in failing[not isinstance(error, RankCrash) :]:
        assert f"rank {rank}: ValueError: {rank}" in notes
