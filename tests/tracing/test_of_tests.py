"""--harness-trace."""

import pytest
from trace_files import Trace

ALL = "collectives of ranks 0-1"


@pytest.fixture
def traced(suite, pytester):
    """Run a test file. Returns pytest's result, and the traces by their tests' names."""

    def run(source, *arguments):
        result = suite(source, "--harness-trace=out/traces", *arguments)
        paths = (pytester.path / "out/traces").iterdir()
        return result, {path.name.split("-")[1]: Trace(path) for path in paths}

    return run


def test_each_test_with_ranks_gets_a_file_of_its_own(traced):
    result, traces = traced("""
        @pytest.mark.ranks(2)
        def test_first(world):
            dist.barrier()

        def test_without_ranks():
            pass

        @pytest.mark.ranks(2, verify=False)
        def test_unchecked(world):
            dist.broadcast(torch.ones(3), 1)

        def test_run():
            for _ in range(2):
                harness.run(lambda world: dist.all_reduce(torch.ones(1)))
    """)
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*traces for Perfetto: *out/traces*"])
    assert {name: trace.names_on("rank 1", ALL) for name, trace in traces.items()} == {
        "test_first": ["barrier"],
        "test_unchecked": ["broadcast"],
        "test_run": ["all_reduce", "all_reduce"],
    }
    trace = traces["test_unchecked"]
    assert trace.processes == ["run", "rank 0", "rank 1"]
    assert "not a GPU's" in trace.note and trace.names_on("run", "note") == [trace.note]
    assert trace.on("rank 0", ALL)[0].args["call"] == "broadcast float32[3] root=1"
    assert len(trace.arrows["collective"]) == 1 and not trace.faults


def test_arrows_join_the_sides_of_each_call(traced):
    _, traces = traced(
        """
        @pytest.mark.ranks(3, device="simcuda")
        def test_calls(world):
            pair = dist.new_group([0, 2])
            for size in (1, 2):
                time.sleep(0.05 * (world.rank == size))
                dist.all_reduce(torch.ones(size, device=world.device))
            if world.rank != 1:
                x = [torch.ones(size, device=world.device) for size in (3, 4)]
                for work in [dist.all_reduce(each, group=pair, async_op=True) for each in x]:
                    work.wait()
            x = torch.ones(5, device=world.device)
            if world.rank < 2:
                dist.send(x, 1) if world.rank == 0 else dist.recv(x, 0)
    """,
        "--harness-devices=simcuda",
    )
    joined = {}
    for first, second in traces["test_calls"].arrows["collective"]:
        assert first.args["bytes"] == second.args["bytes"]
        assert first.end >= second.start  # the early one lasts until the late one has come
        joined.setdefault(first.args["bytes"] // 4, set()).update((first.process, second.process))
    everyone, pair = {"rank 0", "rank 1", "rank 2"}, {"rank 0", "rank 2"}
    assert joined == {1: everyone, 2: everyone, 3: pair, 4: pair, 5: {"rank 0", "rank 1"}}


def test_streams_are_tracks_and_waits_are_arrows(traced):
    result, traces = traced(
        """
        pytestmark = pytest.mark.ranks(1, device="simcuda")

        def two_streams(waits):
            side = torch.cuda.Stream()
            with torch.cuda.stream(side):
                x = torch.ones(512, 512, device="cuda")
                product = x @ x
            for _ in range(waits):
                torch.cuda.current_stream().wait_stream(side)
            total = product.sum()
            dist.all_reduce(total, async_op=True).wait()
            time.sleep(0.01)
            total.neg().item()

        def test_waiting(world):
            two_streams(waits=2)

        def test_racing(world):
            two_streams(waits=0)
        """,
        "--harness-devices=simcuda",
    )
    result.assert_outcomes(passed=1, failed=1)
    trace = traces["test_waiting"]
    (side,) = {each.track for each in trace.slices if each.track.startswith("stream 0x")}
    ones, product = trace.on("rank 0", side)
    assert (ones.name, product.name, product.line) == ("ones", "mm", ones.line + 1)
    assert product.end - product.start > 20  # microseconds, where a slice without an end has 2
    default = trace.on("rank 0", "the default stream of cuda:0")
    assert [each.name for each in default[:4]] == ["wait", "sum", "wait", "neg"]
    assert default[3].start - default[1].end >= 10_000  # the sleep is in no op
    arrows = [(source.name, target.name, target.track) for source, target in trace.arrows["wait"]]
    assert arrows == [
        ("mm", "wait", default[0].track),
        ("sum", "all_reduce", "collectives of rank 0"),
        ("all_reduce", "wait", default[0].track),
        (default[-1].name, "wait", "host"),
    ]
    assert not trace.faults

    trace = traces["test_racing"]
    assert not trace.arrows
    assert trace.names_on("rank 0", default[0].track) == ["sum"]  # and no op of the report's
    assert [(fault.process, fault.name) for fault in trace.faults] == [
        ("run", "StreamRace"),
        ("rank 0", "StreamRace"),
    ]
    assert "sum reads it on the default stream of cuda:0" in trace.faults[1].args["report"]


def test_memory_is_a_counter_and_running_out_of_it_a_mark(traced):
    _, traces = traced(
        """
        @pytest.mark.ranks(1, device="simcuda", gpu_memory="1MiB")
        def test_memory(world):
            first = torch.ones(1024, device="cuda")
            second = torch.ones(2048, device="cuda")
            del first
            with pytest.raises(torch.OutOfMemoryError):
                torch.ones(2**20, device="cuda")
    """,
        "--harness-devices=simcuda",
    )
    trace = traces["test_memory"]
    assert trace.counters["rank 0", "cuda:0 memory"] == [4096, 12288, 8192, 0]
    (fault,) = trace.faults
    assert fault.name == "OutOfMemoryError" and "allocate 4.00 MiB" in fault.args["report"]


def test_faults_are_marked(traced):
    result, traces = traced("""
        pytestmark = pytest.mark.ranks(2)

        def test_deadlock(world):
            dist.barrier()
            if world.rank:
                dist.all_reduce(torch.ones(1))

        def test_mismatch(world):
            dist.all_reduce(torch.ones(1 + world.rank))

        def test_error(world):
            assert world.rank == 0, 'a "quoted" \\N{SNOWMAN}'

        def test_kill(world):
            dist.barrier()
            if world.rank:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["*- trace -*", "*/out/traces/test_it.py-test_deadlock-*.json"])
    verdicts = {
        name: [fault.name for fault in trace.faults if fault.process == "run"]
        for name, trace in traces.items()
    }
    assert verdicts == {
        "test_deadlock": ["Deadlock"],
        "test_mismatch": ["CollectiveMismatch"],
        "test_error": ["AssertionError"],
        "test_kill": ["RankCrash"],
    }
    stuck = ["barrier", "all_reduce (never joined by rank 0)"]
    assert traces["test_deadlock"].names_on("rank 1", ALL) == stuck
    (sides,) = traces["test_mismatch"].arrows["collective"]
    assert {side.args["bytes"] for side in sides} == {4, 8}
    (own,) = (fault for fault in traces["test_error"].faults if fault.process != "run")
    assert own.process == "rank 1" and 'a "quoted" \N{SNOWMAN}' in own.args["report"]
    assert traces["test_kill"].names_on("rank 1", ALL) == ["barrier"]


def test_calls_that_have_no_known_partner_spoil_no_arrow(traced):
    result, traces = traced("""
        @pytest.mark.ranks(2)
        def test_refused(world):
            if world.rank:
                with pytest.raises(harness.CollectiveHazard):
                    dist.all_reduce(torch.ones(4, 4)[:, 0])
            dist.all_reduce(torch.ones(1))

        @pytest.mark.ranks(2)
        def test_any_source(world):
            for size, source in ((1, None), (2, 0)):
                x = torch.ones(size)
                dist.recv(x, source) if world.rank else dist.send(x, 1)
    """)
    result.assert_outcomes(passed=2)
    refused, any_source = traces["test_refused"], traces["test_any_source"]
    assert refused.names_on("rank 1", ALL) == ["all_reduce (refused)", "all_reduce"]
    assert [[side.name for side in sides] for sides in refused.arrows["collective"]] == [
        ["all_reduce", "all_reduce"]
    ]
    assert any_source.names_on("rank 0", "messages to rank 1") == ["send", "send"]
    assert not any_source.arrows


def test_any_id_makes_a_file_in_the_folder(suite, pytester):
    source = """
        @pytest.mark.ranks(1)
        @pytest.mark.parametrize("name", ["../a", "..:a", "x" * 300, "y" + "x" * 300])
        def test_it(world, name):
            pass
    """
    suite(source, "-o", "harness_trace=traces").assert_outcomes(passed=4)
    assert [Trace(path).processes for path in pytester.path.glob("traces/*.json")] == 4 * [
        ["run", "rank 0"]
    ]


@pytest.mark.parametrize(
    ("folder", "error"), [("test_it.py", "cannot write to the folder"), ("", "expected a folder")]
)
def test_a_bad_folder(suite, folder, error):
    result = suite("", f"--harness-trace={folder}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"--harness-trace: {error}" in result.stderr.str()
