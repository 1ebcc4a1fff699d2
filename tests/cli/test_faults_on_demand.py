"""The watchdog and ``--fault``, as a user of harness-sim meets them."""

import re
import signal

import pytest

from harness.cli import command

TRAIN = """
    import datetime, os, sys, torch, torch.distributed as dist
    rank, path = int(os.environ["RANK"]), sys.argv[1]
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The agent's store outlives a restart, with the addresses of the ranks that have gone.
    store, _, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    step, weights = 0, torch.zeros(4, device="cuda")
    if os.path.exists(path):
        step, weights = torch.load(path, map_location="cuda")
        print(f"resumed after step {step}\\n", end="")
    for step in range(step + 1, 7):
        torch.manual_seed(10 * step + rank)
        gradient = weights - torch.randn(4, device="cuda")
        dist.all_reduce(gradient)
        weights -= 0.1 * gradient
        if rank == 0:
            torch.save((step, weights), path + ".new")
            os.replace(path + ".new", path)
    print(f"weights {weights.tolist()}\\n", end="")
    dist.destroy_process_group()
"""


@pytest.mark.thorough
def test_a_restarted_job_reaches_the_weights_of_an_unbroken_one(machine):
    machine.write("train.py", TRAIN)
    launch = "torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1", "train.py"
    unbroken = machine.run(*launch, "first.pt")
    broken = machine.run("--fault", "kill:1@4", *launch, "second.pt")
    assert (unbroken.returncode, broken.returncode) == (0, 0), broken.stderr
    assert "rank 1 is killed at its call 4" in broken.stderr
    assert "Connection closed" not in broken.stderr
    assert broken.stdout.count("resumed after step") == 2
    weights = [re.findall("weights .*", each.stdout) for each in (unbroken, broken)]
    assert weights[0] == weights[1] != []


def test_the_watchdog_ends_a_process_and_a_survivor_meets_it_too(machine):
    result = machine.run_jobs(
        """
        def late(rank):
            dist.barrier()
            dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.5))
            while rank == 1 and not os.path.exists("ended"):
                time.sleep(0.01)  # the late line
            try:
                dist.all_reduce(x := torch.ones(1, device="cuda"))
                x.item()
            except Exception as error:
                print("caught", error)

        ranks = start(late)
        ranks[0].join()
        open("ended", "w").close()
        finish("late", ranks)
        """
    )
    assert result.returncode == 1
    assert result.stdout == f"late {-signal.SIGABRT} {-signal.SIGABRT}\n"
    report = result.stderr[result.stderr.index("job 1 in late: RankTimeout: Watchdog caught") :]
    assert "It waits for rank 1.\nStack of rank 1:" in report
    assert re.search(r"program.py:\d+: in late\n +(time.sleep|while rank)", report)
    assert "can only time out, since a peer has exited" in report
    assert "Connection closed" not in result.stderr


def test_a_fault_that_never_comes_fails_the_run(machine):
    result = machine.run("--fault", "stall:1@9:1", "true")
    assert result.returncode == 1
    assert "the fault stall:1@9:1 never happened" in result.stderr


def test_a_fault_for_a_rank_that_does_not_exist_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["--nodes", "2", "--gpus", "2", "--fault", "kill:4@1", "true"])
    assert "rank 4, which does not exist. The ranks are 0 to 3." in capsys.readouterr().err
