"""harness-sim's cards, its closing table, --report and --trace."""

import json
import subprocess
import sys
import textwrap

import pytest
from trace_files import Trace

from harness.cli import command

# Ranks are forked, so that torch is imported once.
PREAMBLE = """\
import os, signal, sys, torch, torch.distributed as dist

def job(function):
    def as_rank(rank):
        store = f"file://{os.getcwd()}/{function.__name__}"
        dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
        torch.cuda.set_device(rank)
        function(rank)

    context = torch.multiprocessing.get_context("fork")
    ranks = [context.Process(target=as_rank, args=(rank,)) for rank in range(2)]
    for step in ("start", "join"):
        for process in ranks:
            getattr(process, step)()

"""


@pytest.fixture
def simulate(tmp_path):
    def run(source, *flags):
        (tmp_path / "program.py").write_text(PREAMBLE + textwrap.dedent(source))
        words = [sys.executable, "-m", "harness.simulate", *flags, sys.executable, "program.py"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_the_table_has_every_rank_however_it_ended(simulate, tmp_path):
    source = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,1"

        @job
        def first(rank):
            assert torch.cuda.mem_get_info() == (2**20, 2**20)
            assert torch.cuda.get_device_properties(rank).total_memory == 2**20
            torch.ones(2**18 * (1 + rank), dtype=torch.uint8, device="cuda")
            torch.cuda.reset_peak_memory_stats()
            dist.all_reduce(torch.ones(256, device="cuda"))

        @job
        def second(rank):
            dist.broadcast(torch.ones(512, device="cuda"), 0)
            if rank:
                torch.ones(1, device="cuda:0")
                os.kill(os.getpid(), signal.SIGKILL)
            torch.ones(2**20, device="cuda")
    """
    result = simulate(source, "--gpus", "3", "--gpu-memory", "1MiB")
    assert "OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 MiB" in result.stderr
    line = f"{tmp_path / 'program.py'}:31"
    table = result.stderr.partition("harness-sim: used on")[2].splitlines()
    assert table[:6] + table[-5:] == [
        " the GPUs (A100-80GB, 1.00 MiB each):",
        "  rank  GPU   allocated    reserved         whole GPU  collectives  their bytes",
        "     0    2  256.00 KiB  256.00 KiB  256.00 KiB (25%)            2     3.00 KiB",
        "     1    1  512.00 KiB  512.00 KiB  512.00 KiB (50%)            2     3.00 KiB",
        "     1    2   512 bytes   512 bytes  256.00 KiB (25%)",
        "  The highest peak, of rank 1 on GPU 1:",
        "  Ran out of memory: rank 0. A peak leaves out what was refused.",
        f"  On another rank's GPU: rank 1 had a context on GPU 2, which is that of rank 0, from "
        f"{line}, and 512 bytes of tensors there, most from {line}.",
        "  Call torch.cuda.set_device first, and give torch.load a map_location.",
        "  The run was cut short: ranks 0-1 failed or got killed. A whole run may need more.",
        "  A size under 4 GiB counts tensors alone: no context, NCCL or fragmentation.",
    ]
    assert result.returncode == 0


def test_the_report_splits_the_peak_and_the_tools_see_it(simulate, tmp_path):
    source = """
        import subprocess, pynvml

        def ask(*words):
            return subprocess.run(["nvidia-smi", *words], capture_output=True, text=True)

        @job
        def train(rank):
            model = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
            optimizer = torch.optim.Adam(model.parameters(), foreach=False)
            for _ in range(2):
                model(torch.ones(4096, 1024, device="cuda")).sin().sum().backward()
                dist.all_reduce(model.weight.grad)
                optimizer.step()
            free, total = torch.cuda.mem_get_info()
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByIndex(rank)
            assert pynvml.nvmlDeviceGetName(handle) == torch.cuda.get_device_name()
            assert pynvml.nvmlDeviceGetMemoryInfo(handle).free == free
            (process,) = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            assert process.pid == os.getpid()
            fields = "--query-gpu=index,memory.used,power.draw"
            row = ask(fields, "--format=csv,noheader,nounits", "-i", str(rank)).stdout
            assert row == f"{rank}, {total - free >> 20}, [N/A]\\n"
            if rank:
                assert ask("-L").stdout.count("Simulated NVIDIA H100") == 2
                assert "not a valid field" in ask("--query-gpu=colour").stderr
    """
    result = simulate(source, "--gpu-model", "h100", "--report", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["fits"], report["gpu_model"]) == (1, True, "H100"), (
        result.stderr
    )
    (use,) = report["ranks"][1]["gpus"]
    mib = {part: nbytes >> 20 for part, nbytes in use["parts"].items()}
    assert (mib["parameters"], mib["gradients"], mib["optimizer_state"]) == (4, 4, 8)
    assert (mib["activations"], mib["workspaces"], mib["nccl"]) == (48, 64, 1536)
    assert sum(use["parts"].values()) == use["peak_total"] == report["gpus"][1]["peak_total"]
    assert ".sin().sum().backward()" in use["lines"][0]["source"]
    assert "8.00 MiB  optimizer state" in result.stderr and "cut short" not in result.stderr


def test_a_trace_has_every_job_and_its_fault(simulate, tmp_path):
    source = """
        os.chdir(os.makedirs("elsewhere") or "elsewhere")

        @job
        def sound(rank):
            dist.all_reduce(torch.ones(1, device="cuda"))

        @job
        def stuck(rank):
            x = torch.ones(1, device="cuda")
            dist.all_reduce(x)
            dist.recv(x, 1 - rank)

        torch.ones(1, device="cuda") + torch.ones(1, device="cuda:1")
    """
    result = simulate(source, "--trace", "trace.json")
    assert result.returncode == 1
    assert f"the trace is in {tmp_path / 'trace.json'}" in result.stderr
    trace = Trace(tmp_path / "trace.json")
    run, parent, *ranks = trace.processes
    assert ranks == [f"job {job}, rank {rank}" for job in (1, 2) for rank in (0, 1)]
    joined = [sorted(side.process for side in sides) for sides in trace.arrows["collective"]]
    assert sorted(joined) == [ranks[:2], ranks[2:]]
    assert trace.names_on(ranks[3], "messages from rank 0") == ["recv (never joined by rank 0)"]
    assert max(trace.counters[ranks[1], "cuda:1 memory"]) == 512
    faults = sorted((fault.name, fault.process) for fault in trace.faults)
    assert faults == [("Deadlock", run), ("RuntimeError", parent)]
    (report,) = (fault.args["report"] for fault in trace.faults if fault.process == run)
    assert report.startswith("job 2: ranks 0-1 wait for each other")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--gpu-memory", "24"], "Did you mean '24GiB'?"),
        (["--gpu-memory", "24G"], "Write 24GiB"),
        (["--gpu-memory", "lots"], "must be a size such as '24GiB'"),
        (["--gpu-memory", "24000"], "Write '24000MiB'"),
        (["--gpu-model", "H1000"], "Choose from T4, V100"),
        (["--report", "train.py"], "'train.py' exists, and is no report of ours"),
        (["--trace", "."], "is a folder"),
        (["--trace", "absent/trace.json"], "No such file or directory"),
        (["--trace", "train.py"], "'train.py' exists, and is no trace of ours"),
    ],
)
def test_bad_flags_stop_the_command_before_it_runs(flags, error, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("precious")
    with pytest.raises(SystemExit, match="2"):
        command.main([*flags, "touch", "ran"])
    assert error in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.py": "precious"}


def test_a_trace_replaces_an_earlier_one_and_must_get_written(tmp_path):
    (tmp_path / "out").mkdir()
    start = [sys.executable, "-m", "harness.simulate", "--trace", "out/trace.json"]
    for _ in range(2):
        result = subprocess.run([*start, "true"], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0 and "peak memory" not in result.stderr
        assert Trace(tmp_path / "out/trace.json").processes == ["run"]
    result = subprocess.run([*start, "rm", "-r", "out"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 1 and b"the trace could not be written" in result.stderr


def test_the_trace_can_be_read_while_the_command_runs(simulate, tmp_path):
    source = """
        import contextlib, json, time

        def is_drawn(name):
            with contextlib.suppress(OSError, ValueError), open("trace.json") as file:
                return any(each["name"] == name for each in json.load(file)["traceEvents"])

        torch.ones(1, device="cuda").cos()
        while not is_drawn("cos"):
            time.sleep(0.1)
        torch.ones(1, device="cuda").sin()
    """
    assert simulate(source, "--trace", "trace.json").returncode == 0
    names = [each.name for each in Trace(tmp_path / "trace.json").slices]
    assert names.count("cos") == names.count("sin") == 1
