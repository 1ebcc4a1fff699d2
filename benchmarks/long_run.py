"""Is a long run flat? Ten times the steps should take ten times the time, and no more memory.

    python benchmarks/long_run.py [STEPS] [MODE ...]

Each mode is one run. After a warm-up, it compares the first tenth of the steps with all of them.
Time is CPU seconds and memory is resident, both summed over the ranks and harness-sim.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from measuring import print_table, verdict

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
MODES = {  # the layers' width, and the command
    "values": (32, TORCHRUN),
    "shapes-only": (4096, ["--shapes-only", *TORCHRUN]),
    "trace": (32, ["--trace", "trace.json", *TORCHRUN]),
    "world-size": (4096, ["--shapes-only", "--world-size", "1024", sys.executable]),
}
WARM_UP = 100


def make_step(width):
    """FSDP2, DDP, a side stream for pinned batches, a message and a logged loss."""
    from torch.distributed.fsdp import fully_shard

    sharded = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(2))).cuda()
    for part in (*sharded, sharded):
        fully_shard(part)
    head = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, 8).cuda())
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (sharded, head)]
    side, rank, last = torch.cuda.Stream(), dist.get_rank(), dist.get_world_size() - 1

    def step(number):
        with torch.cuda.stream(side):
            batch = torch.randn(32 + number % 8, width).pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_event(side.record_event())
        batch.record_stream(torch.cuda.current_stream())
        (loss := head(sharded(batch)).square().mean()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach(), async_op=True).wait()
        dist.send(loss, 0) if rank else dist.recv(loss, last)
        loss.item()

    return step


def used():
    """Measure harness-sim and all processes under it."""
    command = next(p for p in psutil.Process().parents() if "harness.simulate" in p.cmdline())
    family = [command, *command.children(recursive=True)]
    seconds = sum(sum(each.cpu_times()[:2]) for each in family)
    return seconds, sum(each.memory_info().rss for each in family)


def train(width, steps):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    step, samples = make_step(width), []
    for number in range(-WARM_UP, steps + 1):
        step(number)
        if number >= 0 and number % (steps // 10) == 0 and dist.get_rank() == 0:
            samples.append(used())
            Path("samples.json").write_text(json.dumps(samples))
    dist.destroy_process_group()


def measure(mode, steps):
    width, words = MODES[mode]
    script = [os.path.abspath(__file__), "train", str(width), str(steps)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness.simulate", *words, *script]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if ended.returncode:
            raise SystemExit(ended.stderr)
        seconds, memory = zip(*json.loads(Path(folder, "samples.json").read_text()), strict=True)
    print(f"{mode}, MB after each tenth:", *(each // 10**6 for each in memory), flush=True)
    return seconds[1] - seconds[0], seconds[-1] - seconds[0], memory[1], memory[-1]


def main(steps="2000", *modes):
    rows, are_flat = [], []
    for mode in modes or MODES:
        short, long, before, after = measure(mode, int(steps))
        are_flat.append(long < 11 * short and after < 1.02 * before)
        times = f"{short:.1f} s", f"{long:.1f} s", f"{long / short:.1f}"
        memory = f"{before / 1e6:.0f} MB", f"{after / 1e6:.0f} MB"
        rows.append((mode, *times, *memory, verdict(are_flat[-1])))
    print_table(("mode", "a tenth", "all", "ratio", "RAM at a tenth", "at the end", "flat"), rows)
    return 0 if all(are_flat) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(*map(int, sys.argv[2:]))
    else:
        sys.exit(main(*sys.argv[1:]))
