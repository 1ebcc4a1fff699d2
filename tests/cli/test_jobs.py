"""The checks, across processes that somebody else has started. One command runs many jobs."""

import re

CORRECT = """
    import socket

    def add_up(rank):
        x = torch.ones(2, device="cuda")
        dist.all_reduce(x)
        assert x.tolist() == [2, 2]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    at_once = start(add_up), start(add_up, init_method="env://")
    finish("at_once", sum(at_once, []))

    @job
    def in_a_row(rank):
        add_up(rank)
        dist.destroy_process_group()
        store = dist.FileStore("again", 2)
        dist.init_process_group("nccl", store=store, rank=1 - rank, world_size=2)
        add_up(rank)

    @job
    def slow(rank):
        time.sleep(0.7 * rank)
        add_up(rank)

    @job
    def never_waited(rank):
        x = torch.full((2,), rank, device="cuda")
        time.sleep(0.2 * rank)
        (dist.irecv if rank else dist.isend)(x, 1 - rank)
        dist.destroy_process_group()
        assert x.tolist() == [0, 0]

    @job
    def expected(rank):
        with unittest.TestCase().assertRaisesRegex(RuntimeError, "same device"):
            torch.ones(2, device="cuda") + torch.ones(2)

    @job
    def expected_race(rank):
        x = torch.ones(2, device="cuda")
        work = dist.all_reduce(x, async_op=True)
        with unittest.TestCase().assertRaises(sys.modules["harness"].StreamRace):
            x.mul_(2)
        work.wait()

    @job
    def own_failure(rank):
        add_up(rank)
        if rank:
            raise SystemExit(3)
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
        add_up(rank)  # in which the watchdog ends it
"""
FAULTY = """
    @job
    def deadlock(rank):
        dist.recv(x := torch.ones(2, device="cuda"), 1 - rank)
        x.cpu()

    @job
    def crossed(rank):
        out, back = torch.ones(2, device="cuda"), torch.ones(2, device="cuda")
        for work in dist.isend(out, 1 - rank), dist.irecv(back, 1 - rank):
            work.wait()

    @job
    def mismatch(rank):
        try:
            dist.all_reduce(torch.ones(2 + rank, device="cuda"))
        except BaseException:
            pass

    @job
    def abandoned(rank):
        if rank:
            dist.broadcast(y := torch.ones(2, device="cuda"), 0)
            y.cpu()

    @job
    def too_late(rank):
        dist.barrier()
        if rank:
            time.sleep(0.3)
            late = dist.P2POp(dist.isend, torch.ones(2, device="cuda"), 0)
            dist.batch_isend_irecv([late])[0].wait()

    @job
    def crossed_and_gone(rank):
        back, out = torch.ones(2, device="cuda"), torch.ones(2, device="cuda")
        for work in dist.irecv(back, 1 - rank), dist.isend(out.clone(), 1 - rank):
            work.wait()
        os._exit(0)

    @job
    def race(rank):
        z = torch.ones(2, device="cuda")
        dist.all_reduce(z, async_op=True)
        try:
            z.mul_(2)
        except Exception:
            os._exit(0)

    def hazard(rank):
        try:
            dist.all_reduce(torch.ones(4)[::2])
        except Exception:
            pass

    job(hazard, backend="gloo")

    @job
    def afterwards(rank):
        dist.barrier()
"""


def reports(result):
    """By the name of the job's function."""
    found = re.findall(
        r"(?ms)^harness-sim: job [^:]* in (\w+): (.*?)(?=^harness-sim)", result.stderr
    )
    return dict(found)


def test_correct_jobs_raise_no_alarm(machine):
    result = machine.run_jobs(CORRECT)
    assert result.stdout.splitlines() == [
        "at_once 0 0 0 0",
        "in_a_row 0 0",
        "slow 0 0",
        "never_waited 0 0",
        "expected 0 0",
        "expected_race 0 0",
        "own_failure -6 3",
    ], result.stderr
    assert (result.returncode, reports(result)) == (0, {})
    assert "warning" not in result.stderr


def test_each_fault_is_reported_with_its_line_and_fails_the_command(machine):
    result = machine.run_jobs(FAULTY)
    found = reports(result)
    for name, kind, line in (
        ("deadlock", "Deadlock: ranks 0-1 wait for each other", "dist.recv("),
        ("crossed", "Deadlock: on NCCL, ranks 0-1 may wait", "dist.isend(out,"),
        ("mismatch", "CollectiveMismatch: ranks 0-1 disagree on the shape", "2 + rank"),
        ("abandoned", "Deadlock", "dist.broadcast("),
        ("too_late", "Deadlock: rank 0 returned while rank 1 still waited", "[late]"),
        ("crossed_and_gone", "Deadlock: on NCCL, ranks 0-1 would wait", "out.clone()"),
        ("race", "StreamRace", "z.mul_(2)"),
        ("hazard", "CollectiveHazard", "[::2]"),
    ):
        report = found.pop(name)
        assert report.startswith(kind) and machine.line_of(line) in report, result.stderr
    assert found == {}
    assert "rank 1 in race" in result.stderr
    assert {"deadlock 1 1", "mismatch 1 1", "afterwards 0 0"} <= {*result.stdout.splitlines()}
    assert "though the command itself exited with 0" in result.stderr
    assert result.returncode == 1


def test_flags_allow_a_hazard_and_verify_results(machine):
    source = """
        def strided(rank):
            dist.all_reduce(torch.arange(4.0)[::2])

        job(strided, backend="gloo")

        @job
        def race(rank):
            x = torch.ones(2, device="cuda")
            with torch.cuda.stream(torch.cuda.Stream()):
                x.add_(1)
            torch.cuda.synchronize()
    """
    result = machine.run_jobs(source, "--allow-hazards", "strided,stream-race", "--verify")
    assert (result.stdout, [*reports(result)]) == ("strided 0 0\nrace 0 0\n", ["strided"])
    assert (result.returncode, reports(result)["strided"][:14]) == (1, "AssertionError")


def test_a_fallback_from_an_error_that_cuda_raises_too_is_only_noted(machine):
    source = """
        for _ in range(30):
            try:
                torch.ones(2, device="cuda") + torch.ones(2)
            except RuntimeError:
                pass
    """
    result = machine.run_jobs(source)
    (note,) = (line for line in result.stderr.splitlines() if line.startswith("harness-sim: note"))
    assert "on the same device" in note and machine.line_of("+ torch.ones(2)") in note
    assert result.returncode == 0


def test_a_gloo_group_of_some_ranks_under_a_bound_one_gets_a_warning(machine):
    source = """
        def make_groups(rank):
            store = dist.FileStore("store", 2)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=rank)
            dist.new_group(backend="gloo"), dist.new_group([0])
            dist.new_group([0], backend="gloo")

        torch.multiprocessing.start_processes(make_groups, nprocs=2, start_method="fork")
    """
    result = machine.run_jobs(source)
    (warning,) = (line for line in result.stderr.splitlines() if "CollectiveWarning" in line)
    assert machine.line_of('[0], backend="gloo"') in warning and "can hang on GPUs" in warning
