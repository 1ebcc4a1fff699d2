"""No false pass, a readable report, and healthy ranks for the next test."""

import pytest

NEXT_TEST = """
@pytest.mark.ranks(2)
def test_next(world):
    total = torch.ones(1)
    dist.all_reduce(total)
    print(total)
    assert total.item() == 2
"""


@pytest.mark.parametrize(
    ("marker", "rank_0", "rank_1", "outcome"),
    [
        ("", "pytest.skip('no')", "time.sleep(0.5); 1 / 0", "failed"),
        ("", "pytest.xfail('known')", "1 / 0", "failed"),
        ("", "pytest.skip('no')", "os._exit(0)", "failed"),
        ("", "pytest.skip('no')", "raise RuntimeError('my loader: Broken pipe')", "failed"),
        (
            "",
            "pytest.skip('no')",
            "\n        try: 1 / 0\n        finally: dist.barrier()",
            "failed",
        ),
        (
            "",
            "pytest.skip('no')",
            "\n        try: dist.barrier()\n        finally: 1 / 0",
            "failed",
        ),
        ("", "pytest.skip('no')", "dist.new_group()", "skipped"),
        ("", "sys.stdout.close()", "torch.device('meta').__enter__()", "passed"),
        ("", "pytest.skip('no')", "pytest.skip('no')", "skipped"),
        ("", "pass", "pytest.skip('no')", "skipped"),
        ("", "dist.barrier()", "pytest.skip('no')", "skipped"),
        ("", "world.gather(1)", "pytest.importorskip('absent')", "skipped"),
        ("", "pass", "pytest.xfail('known')", "xfailed"),
        ("", "pass", "sys.exit(0)", "failed"),
        ("", "pass", "os._exit(0)", "failed"),
        ("", "pass", "raise KeyboardInterrupt", "failed"),
        ("", "pass", "pytest.fail('no')", "failed"),
        ("", "pass", "return (n for n in [1])", "failed"),
        ("", "dist.barrier()", "pass", "failed"),
        ("", "dist.destroy_process_group()", "dist.destroy_process_group()", "passed"),
        ("xfail(raises=KeyError)", "{}[0]", "dist.barrier()", "xfailed"),
        ("xfail(raises=KeyError)", "{}[0]", "1 / 0", "failed"),
        ("xfail(strict=True)", "pass", "pass", "failed"),
        ("skipif(True, reason='')", "1 / 0", "1 / 0", "skipped"),
    ],
)
def test_verdict(suite, marker, rank_0, rank_1, outcome):
    decorator = f"@pytest.mark.{marker}\n" if marker else ""
    source = (
        f"{decorator}@pytest.mark.ranks(2, timeout=5)\ndef test_a(world):\n"
        f"    if world.rank == 0: {rank_0}\n    else: {rank_1}\n{NEXT_TEST}"
    )
    expected = {"passed": 1}
    expected[outcome] = expected.get(outcome, 0) + 1
    suite(source).assert_outcomes(**expected)


def test_a_coroutine_fails_because_it_never_ran(suite):
    result = suite("@pytest.mark.ranks()\nasync def test_a(world): pass")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*returned a coroutine, so its body never ran*"])


def test_a_decorator_that_drops_the_body_fails_and_one_that_runs_it_passes(suite):
    source = """
        import asyncio, functools
        pytestmark = pytest.mark.ranks(2)
        def driven_by(drive):
            return lambda body: functools.wraps(body)(lambda: drive(body()) and None)
        @driven_by(lambda generator: None)
        def test_dropped(): yield
        @driven_by(asyncio.run)
        async def test_run(): pass
    """
    result = suite(source)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["E*made and dropped a generator*"])


def test_a_plugin_that_takes_over_the_call_cannot_make_it_pass(suite, pytester):
    pytester.makeconftest(
        "def pytest_runtest_setup(item): item.runtest = lambda: None",
    )
    result = suite("@pytest.mark.ranks()\ndef test_a(world): assert False")
    result.assert_outcomes(failed=1)


def test_the_report_is_pytests_usual_one_with_the_rank(suite):
    result = suite(
        """
        def helper(values):
            doubled = [2 * v for v in values]
            assert doubled == [2, 5]

        @pytest.mark.ranks(4)
        def test_a(world):
            print("python", world.rank)
            os.system(f"echo native {world.rank} >&2")
            if world.rank >= 2:
                helper([1, 2])
            dist.barrier()
        """,
        "--showlocals",
    )
    result.stdout.fnmatch_lines(
        [
            "world = World(rank=2, size=4, device='cpu')",
            "    def test_a(world):",
            ">           helper([[]1, 2])",
            "values = [[]1, 2]",
            ">       assert doubled == [[]2, 5]",
            "E*At index 1 diff: 4 != 5",
            "E*Raised on ranks 2-3 of 4.",
            "E*As a result, ranks 0-1 *",
            "doubled    = [[]2, 4]",
            "*Captured stderr rank 3 call*",
            "native 3",
            "*Captured stdout rank 3 call*",
            "python 3",
        ]
    )
    result.stdout.no_fnmatch_line("*harness/*.py*")


def test_a_crash_keeps_its_output_and_shows_its_line(suite):
    result = suite(
        """
        import ctypes
        @pytest.mark.ranks(2)
        def test_a(world):
            if world.rank:
                ctypes.CDLL(None).printf(b"last words from C")
                os.abort()
        """
    )
    result.stdout.fnmatch_lines(
        [">*os.abort()", "E*RankCrash: rank 1 of 2: *SIGABRT", "last words from C"]
    )


def test_output_is_live_and_prefixed_without_capture(suite):
    result = suite("@pytest.mark.ranks()\ndef test_a(world): print('hello', world.rank)", "-s")
    result.stdout.fnmatch_lines_random(["*[[]rank 0] hello 0", "*[[]rank 1] hello 1"])


def test_a_flood_of_output_keeps_both_ends(suite):
    source = """
        @pytest.mark.ranks(1)
        def test_a():
            print("first"); print("x" * 20_000_000); print("last")
            assert False
    """
    result = suite(source)
    result.stdout.fnmatch_lines(["first", "... [[]* bytes cut] ...", "last"])
    assert len(result.stdout.str()) < 2_000_000


def test_slow_imports_do_not_count_against_the_timeout(suite):
    source = """
        if "RANK" in os.environ: time.sleep(2)
        @pytest.mark.ranks(2, timeout=1)
        def test_a(): pass
    """
    suite(source).assert_outcomes(passed=1)


def test_warm_ranks_are_reset_between_tests(suite):
    source = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, Replicate, distribute_tensor
        pytestmark = pytest.mark.ranks(4)
        turns = []

        @pytest.mark.parametrize("turn", range(3))
        def test_a(world, turn):
            turns.append(turn)
            assert turns == list(range(turn + 1))  # the same process
            assert len(dist.distributed_c10d._world.pg_map) == 1
            assert torch.is_grad_enabled() and "LEFT" not in os.environ
            full = torch.ones(4, 4)
            assert (full.dtype, full.device.type) == (torch.float32, "cpu")
            mesh = init_device_mesh("cpu", (2, 2))
            x = distribute_tensor(full, mesh, [Shard(0), Shard(1)])
            harness.assert_matches((x @ x).sum(), (full @ full).sum())
            torch.set_default_dtype(torch.float64)
            torch.set_default_device("meta")
            torch.set_grad_enabled(False)
            os.environ["LEFT"] = "behind"
    """
    suite(source).assert_outcomes(passed=3)


def test_groups_with_hashed_names_do_not_meet_stale_addresses(suite):
    source = """
        @pytest.mark.ranks(3, timeout=20)
        @pytest.mark.parametrize("turn", range(3))
        def test_a(world, turn):
            if world.rank:
                time.sleep(0.1 * world.rank)
                dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
    """
    suite(source).assert_outcomes(passed=3)


def test_a_group_that_a_library_caches_outlives_its_test(suite):
    source = """
        pytestmark = pytest.mark.ranks(2)
        cache, pids = {}, set()

        @pytest.mark.parametrize("turn", range(2))
        def test_uses_the_cached_one(turn):
            pids.add(os.getpid())
            assert len(cache) == turn
            dist.barrier(cache.setdefault("group", cache.get("group") or dist.new_group()))
        def test_lets_go(): cache.clear()
        def test_then_it_is_destroyed():
            assert pids == {os.getpid()} and len(dist.distributed_c10d._world.pg_map) == 1
    """
    suite(source).assert_outcomes(passed=4)
