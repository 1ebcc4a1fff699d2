"""@given across ranks."""

import re

import pytest


@pytest.mark.parametrize("order", [1, -1])
def test_one_draw_serves_all_ranks_and_shrinks(suite, order):
    decorators = ["@pytest.mark.ranks(3)", "@given(n=st.integers(), data=st.data())"][::order]
    result = suite(
        "\n".join(decorators)
        + """
def test_a(world, n, data):
    lists = st.lists(st.integers(0, world.size)).map(lambda l: [world.size, *l])
    items = data.draw(lists, label="items")
    assert world.gather((n, items)) == [(n, items)] * 3
    note("from all")
    note(f"from {world.rank}" if world.rank == 2 else "from the rest")
    assert world.rank < 2 or n < 17 or len(items) < 2
"""
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["E*Raised on rank 2 of 3.", "E*n=17,", "E*Draw 1 (items): [[]3, 0]", "E*rank 2] from 2"]
    )


def test_examples_events_targets_methods_and_parameters(suite):
    result = suite(
        """
        @pytest.mark.ranks(2, 3)
        class TestIt:
            @pytest.mark.parametrize("scale", [2])
            @given(st.integers(0, 1000))
            def test_good(self, world, scale, n):
                event(f"seen by {world.rank}")
                target(n * scale + world.rank, label="score")

        @pytest.mark.ranks(2)
        @given(st.integers())
        @example(123456)
        def test_explicit(n): assert n != 123456
        """,
        "--hypothesis-show-statistics",
    )
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["E*n=123456,", "*seen by 1", "*target score*'score'*"])


def test_assume_on_one_rank_frees_its_peers(suite):
    source = """
        @pytest.mark.ranks(3, timeout=20)
        @settings(max_examples=6)
        @given(st.integers(0, 5))
        def test_a(world, n):
            assume(world.rank != 1 or n % 2)
            total = torch.tensor(n)
            dist.all_reduce(total)
            assert n % 2 and total == 3 * n

        @pytest.mark.ranks(2)
        @given(st.booleans())
        def test_failure_beats_rejection(world, flag):
            assume(world.rank)
            assert flag
    """
    result = suite(source)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*flag=False,"])


def test_an_xfail_example_does_not_hide_another_ranks_bug(suite):
    source = """
        @pytest.mark.ranks(2)
        @given(st.just(1))
        @example(0).xfail(raises=ZeroDivisionError)
        def test_a(world, n): n or ({}[n] if world.rank else 1 / n)
    """
    suite(source).stdout.fnmatch_lines(["E*KeyError*"])


def test_random_module_seeds_the_ranks(suite):
    source = """
        @pytest.mark.ranks(1)
        @given(st.random_module())
        def test_a(seeder): assert seeder.seed == 0 or torch.rand(()) < 0.8
        @pytest.mark.ranks(1)
        @given(st.random_module())
        def test_b(seeder): assert seeder.seed == 0 or torch.rand(()) > 0.2
    """
    suite(source).assert_outcomes(failed=2)


def test_a_test_that_rejects_everything_fails(suite):
    source = "@pytest.mark.ranks()\n@given(st.booleans())\ndef test_a(world, b): assume(world.rank)"
    suite(source).stdout.fnmatch_lines(["E*Unsatisfiable*"])


def test_shrinking_goes_through_crashes_and_rebuilds_fixtures(suite):
    result = suite(
        """
        @pytest.fixture(scope="module")
        def group(world): return dist.new_group()
        @pytest.mark.ranks(2)
        @given(st.integers(0, 100))
        def test_a(world, group, n):
            if n >= 10 and world.rank: os.abort()
            dist.barrier(group)
        """
    )
    result.stdout.fnmatch_lines(["E*RankCrash*SIGABRT", "E*n=10,"])


def test_shrinking_goes_through_timeouts(suite, time_is_up):
    result = suite(
        f"""
        @pytest.mark.ranks(2)
        @given(st.integers(0, 7))
        def test_a(world, n):
            if n >= 3 and world.rank:
                open({str(time_is_up)!r}, "w").close()
                time.sleep(600)
        """
    )
    result.stdout.fnmatch_lines(["E*RankTimeout*", "E*n=3,"])


def test_shrinking_stops_when_its_time_is_up(suite, pytester):
    result = suite(
        """
        @pytest.mark.ranks(1)
        @settings(report_multiple_bugs=False)
        @given(st.lists(st.integers(), min_size=30))
        def test_a(items):
            if len(set(items)) > 20:
                with open("failures", "a") as log: log.write("x")
                time.sleep(0.1)
                raise ValueError
        """,
        "--harness-shrink-time=0.3",
    )
    result.stdout.fnmatch_lines(["E*ValueError"])
    assert len((pytester.path / "failures").read_text()) < 12  # unbounded, it takes hundreds


@pytest.mark.parametrize("fault", ["raise ValueError", "os.abort()"])
def test_two_bugs_stay_two(suite, fault):
    result = suite(
        f"""
        @pytest.mark.ranks(2)
        @given(st.integers(-20, 20))
        def test_a(world, n):
            if n > 5 and world.rank == 0: {fault}
            if n < -5 and world.rank == 1: {fault}
        """
    )
    result.stdout.fnmatch_lines_random(["*2 distinct failures*", "*n=6,", "*n=-6,"])


def test_the_database_and_reproduce_failure(suite, pytester):
    source = """
        from hypothesis import Phase, reproduce_failure
        from hypothesis.database import DirectoryBasedExampleDatabase
        @pytest.mark.ranks(2)
        {decorator}
        @settings(
            derandomize=False, print_blob=True, phases={phases},
            database=DirectoryBasedExampleDatabase("examples"),
        )
        @given(st.data())
        def test_a(world, data): assert data.draw(st.integers()) < 77
    """
    found = suite(source.format(decorator="", phases="list(Phase)"))
    blob = re.search(r"@reproduce_failure\(.*?\)", found.stdout.str())[0]
    for replay in (
        source.format(decorator="", phases="[Phase.reuse]"),
        source.format(decorator=blob, phases="[]"),
    ):
        suite(replay).stdout.fnmatch_lines(["*Draw 1: 77"])


def test_the_deadline_is_off_unless_set(suite):
    result = suite(
        """
        pytestmark = pytest.mark.ranks(2)
        usual = settings(settings.get_profile("default"), max_examples=2, database=None)
        @usual
        @given(st.booleans())
        def test_default(world, flag): time.sleep(0.3)
        @settings(usual, deadline=200)
        @given(st.booleans())
        def test_set(world, flag): time.sleep(0.3)
        """
    )
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED*test_set*DeadlineExceeded*"])


def test_examples_start_alike_and_leave_no_groups(suite):
    source = """
        seen = set()
        @pytest.mark.ranks(4)
        @settings(max_examples=5)
        @given(st.integers())
        def test_a(world, n):
            mesh = world.mesh(2, 2)
            dist.barrier(dist.new_group())
            dist.barrier(mesh.get_group(1))
            seen.add((torch.rand(()).item(), id(mesh), len(dist.distributed_c10d._world.pg_map)))
            assert len(seen) == 1
    """
    suite(source).assert_outcomes(passed=1)


def test_a_draw_is_not_a_barrier(suite):
    source = """
        @pytest.mark.ranks(2, timeout=20)
        @given(st.data(), st.randoms(use_true_random=True))
        def test_a(world, data, generator):
            harness.assert_replicated(generator.random())
            if world.rank: dist.barrier()
            n = data.draw(st.integers().filter(lambda n: n % 3))
            if not world.rank: dist.barrier()
            assert world.gather(n) == [n, n]
    """
    suite(source).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("strategy", "body", "lines"),
    [
        (
            "st.data()",
            "x.draw(st.integers(0, world.rank + 1))",
            ["E*DrawMismatch*call 1:", "E*rank 0: integers(*1)", "E*rank 1: integers(*2)"],
        ),
        (
            "st.data()",
            "world.rank and x.draw(st.booleans())",
            ["E*DrawMismatch*different numbers*", "E*rank 0: 0", "E*rank 1: 1"],
        ),
        (
            "st.data()",
            "r = world.rank; x.draw(st.integers().map(lambda k: k + r))",
            ["E*DrawMismatch*", "E*rank 0: * with r=0", "E*rank 1: * with r=1"],
        ),
        ("st.data()", "x.draw(st.just(dist.group.WORLD))", ["E*the strategy just(*be pickled*"]),
        ("st.data()", "x.draw(st.integers(2, 1))", ["E*InvalidArgument*"]),
        ("st.randoms()", "pass", ["E*the drawn argument 'x' cannot be pickled*st.randoms*"]),
        ("st.functions(returns=st.integers())", "pass", ["E*argument 'x' cannot be pickled*"]),
    ],
)
def test_draws_that_cannot_work_are_named(suite, strategy, body, lines):
    result = suite(f"@pytest.mark.ranks(2)\n@given({strategy})\ndef test_a(world, x): {body}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(lines)


def test_refusals(suite):
    result = suite(
        """
        from hypothesis import stateful
        pytestmark = pytest.mark.ranks(2)
        class Machine(stateful.RuleBasedStateMachine):
            @stateful.rule()
            def step(self): pass
        TestMachine = Machine.TestCase
        def test_runs_a_machine(): stateful.run_state_machine_as_test(Machine)
        @torch.no_grad()
        @given(st.integers())
        def test_wrapped(n): pass
        """
    )
    result.assert_outcomes(errors=2, failed=1)
    result.stdout.fnmatch_lines(
        ["*state machines cannot run*", "*Move it below @given.", "E*state machines cannot run*"]
    )
