"""``harness-sim --timeout`` ends a hang that cannot be proved, and ``--syncs`` lists waits."""

import json

import pytest


def test_a_hang_with_no_proof_is_shown_and_then_ended(machine):
    source = """
    def hangs(rank):
        dist.barrier()
        while rank and not os.path.exists("never"): time.sleep(0.5)
        dist.all_reduce(torch.ones(3, device="cuda"))

    job(hangs)
    """
    ended = machine.run_jobs(source, "--timeout", "4")
    assert (ended.returncode, ended.stdout) == (1, "hangs 1 1\n")
    notice, verdict = ended.stderr.split("RankTimeout: no rank has computed, read or written")
    assert notice.count("nothing has moved for 2 s") == 1
    rows = [line.split() for line in notice.splitlines()]
    assert ["0", "all_reduce", "sum", "float32[3]", machine.line_of("dist.all_reduce")] in rows
    assert ["1", "no", "collective", machine.line_of("while rank")] in rows
    assert "time.sleep(0.5)" in verdict.partition("Stack of rank 1:")[2]
    assert "The last collectives of each rank" in verdict


@pytest.mark.parametrize(
    "work",
    [
        "pass",
        pytest.param("os.write(file, bytes(2**16)); time.sleep(0.2)", marks=pytest.mark.thorough),
        pytest.param("debug()", marks=pytest.mark.thorough),
    ],
)
def test_a_rank_that_computes_writes_or_is_debugged_is_only_late(machine, work):
    source = f"""
    import pdb

    class SlowUser:
        def readline(self):
            time.sleep(8)
            return "continue"

    def debug():
        pdb.Pdb(stdin=SlowUser(), stdout=sys.stderr).set_trace()
        pass

    def late(rank):
        dist.barrier()
        file, end = os.open(os.devnull, os.O_WRONLY), time.monotonic() + 8
        while rank and time.monotonic() < end:
            {work}
        dist.barrier()

    job(late)
    """
    ended = machine.run_jobs(source, "--timeout", "2")
    assert (ended.returncode, ended.stdout) == (0, "late 0 0\n"), ended.stderr
    assert "nothing has moved" not in ended.stderr


def test_syncs_are_counted_with_start_up_apart(machine):
    source = """
    def trains(rank):
        weight = torch.ones(3).cuda().requires_grad_()
        optimizer = torch.optim.SGD([weight])
        for _ in range(4):
            (loss := weight.sum()).backward()
            loss.item()
            optimizer.step()

    job(trains)
    """
    ended = machine.run_jobs(source, "--syncs", "--report", "report.json")
    syncs = json.loads((machine.folder / "report.json").read_text())["syncs"]
    assert [(s["op"], s["line"].split("/")[-1], s["in_start_up"], s["later"]) for s in syncs] == [
        ("item", machine.line_of("loss.item"), 1, 3),
        ("copy to the GPU", machine.line_of(".cuda()"), 1, 0),
    ]
    assert ["1", "3", "item", syncs[0]["line"]] in map(str.split, ended.stderr.splitlines())
