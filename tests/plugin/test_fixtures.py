"""Which fixtures run where, and when they are torn down."""

import textwrap

import pytest

LOGGING = """
def log(text):
    with open("log", "a") as file: print(text, os.environ.get("RANK", "driver"), file=file)
"""


@pytest.fixture
def logged(suite, pytester, monkeypatch):
    """Run a suite that calls log(); returns the result and what each process logged."""
    monkeypatch.delenv("RANK", raising=False)

    def run(source):
        result = suite(LOGGING + textwrap.dedent(source))
        by_process = {}
        for line in (pytester.path / "log").read_text().splitlines():
            text, _, process = line.rpartition(" ")
            by_process.setdefault(process, []).append(text)
        return result, by_process

    return run


def test_where_fixtures_run(logged):
    result, log = logged(
        """
        def traced(name):
            log(f"+{name}"); yield name; log(f"-{name}")
        @pytest.fixture
        def plain(): yield from traced("plain")
        @pytest.fixture
        def direct(world, plain): yield from traced("direct")
        @pytest.fixture
        def indirect(direct): yield from traced("indirect")
        @pytest.fixture(autouse=True)
        def automatic(): yield from traced("automatic")
        @pytest.fixture(autouse=True, scope="module")
        def wide_automatic(): yield from traced("wide_automatic")
        @pytest.fixture
        def patched(monkeypatch): yield from traced("patched")
        @harness.on_ranks
        @pytest.fixture
        def forced(): yield from traced("forced")
        @pytest.fixture(autouse=True)
        @harness.on_driver
        def kept(monkeypatch):
            monkeypatch.setenv("FROM_DRIVER", "yes"); yield from traced("kept")

        @pytest.mark.ranks(2)
        def test_a(indirect, patched, forced, plain, request):
            assert (indirect, plain, os.environ["FROM_DRIVER"]) == ("indirect", "plain", "yes")
            request.addfinalizer(lambda: log("finalizer"))
        """
    )
    result.assert_outcomes(passed=1)
    names = ["automatic", "direct", "indirect", "patched", "forced"]
    in_rank = [f"+{n}" for n in names] + ["finalizer"] + [f"-{n}" for n in reversed(names)]
    in_driver = ["+wide_automatic", "+kept", "+plain", "-plain", "-kept", "-wide_automatic"]
    assert log == {"0": in_rank, "1": in_rank, "driver": in_driver}


def test_wide_fixtures_last_their_scope_and_are_rebuilt_on_new_ranks(logged):
    result, log = logged(
        """
        pytestmark = pytest.mark.ranks(2)
        @pytest.fixture(scope="module")
        def group(world):
            log("+group"); yield dist.new_group([0, 1]); log("-group")
        @pytest.fixture
        def narrow(world):
            yield; log("-narrow")
        def test_one(group): dist.barrier(group)
        def test_two(group): dist.barrier(group)
        def test_fails(group, narrow, world):
            assert world.rank
            dist.barrier(group)
        def test_after(group): dist.barrier(group)
        """
    )
    result.assert_outcomes(passed=3, failed=1)
    assert log["0"] == log["1"] == ["+group", "-narrow", "-group", "+group", "-group"]


def test_teardown_runs_on_survivors_and_after_a_timeout(logged):
    result, log = logged(
        """
        @pytest.fixture
        def resource(world, request):
            yield; log(request.node.originalname); dist.barrier()
        @pytest.mark.ranks(2)
        def test_crash(world, resource): world.rank and os._exit(1)
        @pytest.mark.ranks(2, timeout=1)
        def test_hang(resource): time.sleep(600)
        """
    )
    result.assert_outcomes(failed=2)
    assert log == {"0": ["test_crash", "test_hang"], "1": ["test_hang"]}


def test_a_wide_on_ranks_fixture_also_serves_unmarked_tests(suite):
    source = """
        @pytest.fixture(scope="module")
        @harness.on_ranks
        def pid(): return os.getpid()
        def test_before(pid): assert pid == os.getpid()
        @pytest.mark.ranks(2, 3)
        def test_marked(pid): assert pid == os.getpid()
        def test_after(pid): assert pid == os.getpid()
    """
    suite(source).assert_outcomes(passed=4)


def test_errors_in_rank_fixtures_belong_to_their_phase(suite):
    result = suite(
        """
        pytestmark = pytest.mark.ranks(2)
        @pytest.fixture
        def bad_setup(world): assert world.rank == 0, "in set-up"
        @pytest.fixture
        def bad_teardown(world): yield; assert world.rank == 0, "in teardown"
        @pytest.fixture
        def skipper(world): pytest.skip("from a fixture")
        def test_setup(bad_setup): pass
        def test_teardown(bad_teardown): pass
        def test_skip(skipper): assert False
        """
    )
    result.assert_outcomes(errors=2, passed=1, skipped=1)
    result.stdout.fnmatch_lines(
        ["*ERROR at setup of test_setup*", "E*in set-up", "*ERROR at teardown*", "E*in teardown"]
    )


def test_builtin_fixtures(suite):
    source = """
        import logging
        pytestmark = pytest.mark.ranks(2)
        def test_tmp_path(world, tmp_path):
            (tmp_path / str(world.rank)).touch()
            dist.barrier()
            assert sorted(os.listdir(tmp_path)) == ["0", "1"]
        def test_patches(monkeypatch, mocker):
            monkeypatch.setattr(torch, "pi", 3)
            mocker.patch("os.getlogin", return_value="mocked")
            assert (torch.pi, os.getlogin()) == (3, "mocked")
        def test_patches_are_gone():
            assert torch.pi != 3 and not hasattr(os.getlogin, "return_value")
        def test_capsys(world, capsys):
            print(world.rank)
            assert capsys.readouterr().out == f"{world.rank}\\n"
        def test_capfd(world, capfd):
            os.write(2, b"%d" % world.rank)
            assert capfd.readouterr().err == str(world.rank)
        def test_caplog(world, caplog):
            caplog.set_level(logging.INFO)
            logging.getLogger("mine").info("rank %d", world.rank)
            assert caplog.record_tuples == [("mine", logging.INFO, f"rank {world.rank}")]
        def test_recwarn(world, recwarn):
            warnings.warn(str(world.rank))
            assert [str(w.message) for w in recwarn] == [str(world.rank)]
        def test_session_objects(pytestconfig, tmp_path_factory):
            assert pytestconfig.getoption("maxfail") == 9
            assert tmp_path_factory.mktemp("mine").is_dir()
    """
    suite(source, "--maxfail=9").assert_outcomes(passed=8)


def test_request_in_a_rank(suite):
    source = """
        pytestmark = pytest.mark.ranks(2)
        @pytest.fixture(params=[1, 2], scope="module")
        def scaled(request, world): return request.param * world.size
        @pytest.fixture
        def base(): return 10
        @pytest.fixture
        def late(world, base): return base + world.rank
        @pytest.mark.filterwarnings("ignore:x")
        def test_a(request, world, scaled):
            assert scaled == 2 * request.node.callspec.params["scaled"]
            assert request.getfixturevalue("late") == 10 + world.rank
            assert request.node.get_closest_marker("filterwarnings").args == ("ignore:x",)
        def test_marks_itself(request):
            request.applymarker(pytest.mark.xfail(reason="known"))
            assert False
        class TestOverride:
            @pytest.fixture
            def base(self, base, world): return base + world.size
            def test_b(self, base): assert base == 12
    """
    suite(source).assert_outcomes(passed=3, xfailed=1)


def test_xunit_setup_and_attributes_reach_the_ranks(logged):
    result, log = logged(
        """
        import threading
        def setup_module():
            global SETTING, LOCK
            SETTING, LOCK = "module", threading.Lock()
        @pytest.mark.ranks(2)
        class TestIt:
            @classmethod
            def setup_class(cls): log("class"); cls.shared = "class"
            def setup_method(self): self.rank = dist.get_rank()
            def teardown_method(self, method): log(method.__name__)
            @pytest.fixture
            def sent(self): self.note = "instance"
            def test_a(self, world, sent):
                assert (SETTING, self.shared, self.note) == ("module", "class", "instance")
                assert self.rank == world.rank
                with pytest.raises(harness.PicklingError, match="test_it.LOCK"):
                    LOCK.acquire()
        """
    )
    result.assert_outcomes(passed=1)
    assert log == {"driver": ["class"], "0": ["test_a"], "1": ["test_a"]}


def test_sent_values_still_share_their_parts(suite):
    source = """
        @pytest.fixture
        def model(): return torch.nn.Linear(2, 2)
        @pytest.fixture
        def optimizer(model): return torch.optim.SGD(model.parameters())
        @pytest.mark.ranks()
        def test_a(model, optimizer): assert optimizer.param_groups[0]["params"][0] is model.weight
    """
    suite(source).assert_outcomes(passed=1)


def test_values_that_cannot_be_sent_are_named(suite):
    result = suite(
        """
        import threading
        pytestmark = pytest.mark.ranks(2)
        @pytest.fixture
        def lock(): return threading.Lock()
        @pytest.fixture
        def only_uses_it(lock): return 1
        @pytest.fixture
        @harness.on_driver
        def confused(world): pass
        def test_fixture(lock): pass
        @pytest.mark.parametrize("items", [(n for n in [1])])
        def test_parameter(items): pass
        def test_confused(confused): pass
        def test_fine(only_uses_it): pass
        """
    )
    result.assert_outcomes(errors=3, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*'lock' cannot be pickled*@harness.on_ranks*",
            "*'items' cannot be pickled*",
            "*'confused' is marked @harness.on_driver but needs 'world'*",
        ]
    )


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 added subtests")
def test_a_fixture_that_reports_to_the_session_cannot_swallow_a_failure(suite):
    source = """
        @pytest.mark.ranks()
        def test_a(subtests):
            with subtests.test(): assert False
    """
    suite(source).assert_outcomes(errors=1)


def test_an_installed_plugins_autouse_fixture_keeps_working(suite, pytester):
    pytester.makepyfile(
        installed="""
        import pytest, threading
        @pytest.fixture
        def helper(monkeypatch):
            monkeypatch.setenv("BY_PLUGIN", "yes")
            return threading.Lock()
        @pytest.fixture(autouse=True)
        def watch(request, helper):
            assert isinstance(request.node, pytest.Function)
            with helper: yield
        """
    )
    info = pytester.mkdir("installed-1.dist-info")
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[pytest11]\ninstalled = installed\n")
    pytester.syspathinsert()
    source = """
        @pytest.mark.ranks()
        def test_a(monkeypatch):
            monkeypatch.setattr(torch, "pi", 3)
            assert (os.environ["BY_PLUGIN"], torch.pi) == ("yes", 3)
    """
    suite(source).assert_outcomes(passed=1)


@pytest.mark.parametrize("scope", ["function", "module"])
@pytest.mark.parametrize("next_size", [2, 1], ids=["wanted again", "left until the end"])
def test_a_rank_that_dies_while_idle_is_blamed_on_no_test(suite, scope, next_size):
    source = f"""
        import pathlib, psutil

        @pytest.fixture(scope={scope!r})
        def pid(world):
            yield os.getpid()
            dist.barrier()

        @pytest.mark.ranks(2)
        def test_first(world, pid):
            if world.rank:
                pathlib.Path("pid").write_text(str(pid))

        def test_the_system_kills_an_idle_rank():
            victim = psutil.Process(int(pathlib.Path("pid").read_text()))
            victim.kill()
            victim.wait(60)

        @pytest.mark.ranks({next_size})
        def test_next(pid): dist.barrier()
    """
    suite(source).assert_outcomes(passed=3)
