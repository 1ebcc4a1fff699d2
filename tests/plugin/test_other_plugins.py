"""pytest-cov, pytest-timeout, pytest-rerunfailures and pytest-randomly work beside the harness."""

import json

import pytest

LIBRARY = """\
def by_rank(rank):
    if rank == 0:
        return "first"
    if rank == 1:
        return "second"
    return "never"

def before_a_crash():
    return 1
"""


@pytest.mark.thorough
def test_coverage_counts_lines_and_branches_run_in_ranks(suite, pytester):
    pytester.mkpydir("library").joinpath("code.py").write_text(LIBRARY)
    source = """
        from library import code

        @pytest.mark.no_cover
        @pytest.mark.ranks(2)
        def test_starts_the_ranks(): pass

        @pytest.mark.ranks(2)
        def test_a(world, monkeypatch, tmp_path):
            monkeypatch.chdir(tmp_path)
            code.by_rank(world.rank)

        @pytest.mark.ranks(2)
        def test_b():
            assert not code.before_a_crash()
    """
    options = ["--cov=library", "--cov-branch", "--cov-report=json", "-n", "1"]
    suite(source, *options, own_process=True).assert_outcomes(passed=2, failed=1)
    measured = json.loads((pytester.path / "coverage.json").read_text())["files"]["library/code.py"]
    assert measured["missing_lines"] == [6]
    assert measured["missing_branches"] == [[4, 6]]


@pytest.mark.thorough
def test_pytest_timeout_stops_the_ranks_and_shows_their_stacks(suite):
    source = """
        @pytest.mark.ranks(2)
        def test_warm(): pass

        @pytest.mark.ranks(2)
        @pytest.mark.timeout(2, func_only=True)
        def test_stuck(): time.sleep(600)

        @pytest.mark.ranks(2)
        def test_next(): dist.barrier()
    """
    result = suite(source, own_process=True)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        ["E*Timeout*pytest-timeout*", "E*Stack of ranks 0-1:", "*sleep(600)"]
    )


def test_a_rerun_gets_new_ranks_and_new_fixtures(suite):
    source = """
        @pytest.fixture
        def attempt(world):
            with open(f"attempts{world.rank}", "a") as log:
                log.write("x")
            return os.path.getsize(f"attempts{world.rank}")

        @pytest.mark.ranks(2)
        @pytest.mark.flaky(reruns=2)
        def test_a(world, attempt):
            if attempt == 1 and world.rank:
                os._exit(1)
            assert world.gather(attempt) == [3, 3]
    """
    assert suite(source).parseoutcomes() == {"passed": 1, "rerun": 2}


def test_a_shuffled_order_changes_no_number(suite, pytester):
    source = """
        import random

        @pytest.fixture
        def drawn():
            return random.random()

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("n", range(5))
        def test_a(world, n, drawn):
            if world.rank:
                with open(os.environ["LOG"], "a") as log:
                    print(n, drawn, random.random(), torch.rand(1).item(), file=log)
    """
    logs = []
    for seed in (1, 2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOG", f"log{seed}")
            patch.delenv("PYTEST_ADDOPTS")
            suite(source, f"--randomly-seed={seed}").assert_outcomes(passed=5)
        logs.append((pytester.path / f"log{seed}").read_text().splitlines())
    assert logs[0] != logs[1] and sorted(logs[0]) == sorted(logs[1])
