"""``harness-sim --nodes``."""

import json
import os
import signal

import psutil
import pytest

TRAIN = """
    import os, socket, tempfile, torch, torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    mesh = dist.init_device_mesh("cuda", (2, dist.get_world_size() // 2))
    dist.all_reduce(torch.ones(256, device="cuda"), group=mesh.get_group(1))
    dist.all_reduce(torch.ones(512, device="cuda"))
    facts = socket.gethostname(), tempfile.gettempdir(), torch.cuda.get_device_properties().uuid
    os.write(1, " ".join(map(str, [*facts, "\\n"])).encode())
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("rendezvous", ["static", pytest.param("c10d", marks=pytest.mark.thorough)])
def test_torchrun_on_two_nodes(machine, rendezvous):
    machine.write("train.py", TRAIN)
    launch = f"torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend {rendezvous} train.py"
    ended = machine.run("--nodes", "2", "--report", "report.json", *launch.split())
    assert ended.returncode == 0, ended.stderr
    _, labels, hosts, folders, uuids = zip(*map(str.split, ended.stdout.splitlines()), strict=True)
    assert {*zip(labels, hosts, strict=True)} == {("0]", "sim-node0"), ("1]", "sim-node1")}
    assert (len({*folders}), len({*uuids})) == (2, 4)
    assert not any(map(os.path.exists, folders))
    assert "within nodes  between nodes" in ended.stderr
    assert "another rank's GPU" not in ended.stderr
    ranks = json.loads((machine.folder / "report.json").read_text())["ranks"]
    keys = "node", "collective_bytes", "collective_bytes_between_nodes"
    assert [[rank[key] for key in keys] for rank in ranks] == [
        [node, 3072, 2048] for node in (0, 0, 1, 1)
    ]


def test_a_failure_on_one_node_ends_the_others(machine):
    script = "if [ $NODE_RANK = 1 ]; then printf broken >&2; exit 3; fi; echo $$; exec sleep 600"
    ended = machine.run("--nodes", "2", "sh", "-c", script)
    assert ended.returncode == 3
    assert "[node 1] broken\n" in ended.stderr
    assert "the command on node 1 exited with 3, so it was ended on the others" in ended.stderr
    assert not psutil.pid_exists(int(ended.stdout.removeprefix("[node 0] ")))


def test_ctrl_c_leaves_nothing_of_any_node(machine):
    command = "sh", "-c", 'echo $$ "$TMPDIR"; exec sleep 600'
    with machine.start("--nodes", "3", *command, start_new_session=True) as process:
        found = [process.stdout.readline().split()[2:] for _ in range(3)]
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    assert not any(psutil.pid_exists(int(pid)) or os.path.exists(at) for pid, at in found)


def test_nvidia_smi_shows_the_gpus_of_its_node(machine):
    query = "nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"
    lines = sorted(machine.run("--nodes", "2", *query).stdout.splitlines())
    assert [line[:10] for line in lines] == [f"[node {n}] {i}" for n in "01" for i in "01"]
    assert len({line.split()[-1] for line in lines}) == 4


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--nodes 0 true", "expected a number from 1"),
        ("--nodes 2 torchrun --nnodes=3 train.py", "--nnodes 3 disagrees with --nodes 2"),
        ("--nodes 2 torchrun --node_rank 0 train.py", "each node gets its own NODE_RANK"),
    ],
)
def test_nodes_that_could_not_meet_are_refused(machine, words, error):
    ended = machine.run(*words.split())
    assert (ended.returncode, error in ended.stderr) == (2, True)


def test_the_folder_of_a_killed_run_goes_with_the_next_and_a_live_one_stays(machine):
    command = "sh", "-c", 'echo "$HARNESS_LEASES"; read nothing'
    with machine.start(*command) as killed, machine.start(*command) as live:
        folders = [os.path.dirname(each.stdout.readline()) for each in (killed, live)]
        killed.kill()
        killed.wait()
        machine.run("true")
        assert [*map(os.path.exists, folders)] == [False, True]
