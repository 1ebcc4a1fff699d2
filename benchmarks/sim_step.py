"""Work on simcuda: a step beside the CPU's, 16 bits beside 32, and what finding races adds.

Run it with: python benchmarks/sim_step.py [step] [halves] [races] [long] [llama]
"""

import contextlib
import functools
import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from measuring import print_table, verdict
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from harness.sim.races import checker

WIDE, TINY = (256, 8, 64), (16, 2, 5)  # width, batch, tokens
LONG_RUN = 10_000
PRODUCTS = {
    "product, 512 cubed": (torch.mm, (512, 512), (512, 512)),
    "one row by 2048 x 2048": (F.linear, (1, 2048), (2048, 2048)),
    "convolution, 4 x 64 x 32 x 32": (F.conv2d, (4, 64, 32, 32), (64, 64, 3, 3)),
    "attention, 2 x 4 x 512 x 64": (F.scaled_dot_product_attention, *[(2, 4, 512, 64)] * 3),
}


def stepper(model, inputs, algorithm=torch.optim.SGD):
    optimizer = algorithm(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def one_stream(world, width, batch, tokens):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    return stepper(layer.to(world.device), torch.randn(batch, tokens, width, device=world.device))


def mlp(world, width, rows):
    model = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
    inputs = torch.randn(rows, width, device=world.device)
    return stepper(model.to(world.device), inputs, torch.optim.AdamW)


def fsdp2(world):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(world.device)
    for module in (*model, model):
        fully_shard(module)
    return stepper(model, torch.ones(4, 8, device=world.device))


def best_of(count, step):
    times = []
    for _ in range(count):
        started = time.process_time()
        step()
        times.append(time.process_time() - started)
    return min(times)


class PassingOn(TorchDispatchMode):
    """The least that it costs to see each op from Python."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def best_step(world, is_passed_on, make, *sizes):
    step = make(world, *sizes)
    with PassingOn() if is_passed_on else contextlib.nullcontext():
        return best_of(5 if sizes == WIDE else 30, step)


def with_and_without_the_checker(world, make, *sizes):
    """In turns, and with all other checks on, which verify=False would turn off too."""
    step, best = make(world, *sizes), {False: float("inf"), True: float("inf")}
    for is_on in list(best) * 15:
        torch.cuda.synchronize()
        checker.configure(verify=is_on, allow_hazards=())
        best[is_on] = min(best[is_on], best_of(10, step))
    return best[False], best[True]


def memory_over_a_long_run(world, steps):
    """With no wait by the host, which would let the model forget."""
    step, marks = fsdp2(world), []
    for count in (steps // 10, steps - steps // 10):
        best_of(count, step)
        gc.collect()
        marks.append((psutil.Process().memory_info().rss / 2**20, sys.getallocatedblocks()))
    return marks


def forward_and_backward(world, function, *shapes):
    """Time both in each dtype, in turns."""
    best = {}
    for dtype in [torch.float32, torch.bfloat16, torch.float16] * 5:
        inputs = [torch.randn(each, device="cuda").to(dtype).requires_grad_() for each in shapes]
        grad = torch.randn_like(result := function(*inputs))
        forward = functools.partial(function, *inputs)
        backward = functools.partial(torch.autograd.grad, result, inputs, grad, retain_graph=True)
        best.setdefault(dtype, []).append((best_of(3, forward), best_of(3, backward)))
    return [[*map(min, zip(*times, strict=True))] for times in best.values()]


def halves_against_float32():
    rows = []
    for label, case in PRODUCTS.items():
        (times,) = harness.run(forward_and_backward, *case, world_size=1, device="simcuda")
        for way, wide, *halves in zip(("forward", "backward"), *times, strict=True):
            ratios = [f"{each / wide:.2f}x" for each in halves]
            rows.append(
                (label, way, f"{wide * 1000:.1f} ms", *ratios, verdict(max(halves) <= 1.5 * wide))
            )
    print_table(("On simcuda", "", "float32", "bfloat16", "float16", "1.5x"), rows)


def against_the_cpu():
    rows = []
    with harness.RankPool(1, device="cpu") as cpu, harness.RankPool(1, device="simcuda") as sim:
        ways = [(cpu, False), (cpu, True), (sim, False)]
        for label, case, target in [
            ("transformer layer, width 256", (one_stream, *WIDE), 1.5),
            ("transformer layer, width 16", (one_stream, *TINY), 3),
            ("MLP with AdamW, width 128", (mlp, 128, 64), 2.5),
            ("MLP with AdamW, width 16", (mlp, 16, 8), 2.5),
        ]:
            turns = [[pool.run(best_step, on, *case)[0] for pool, on in ways] for _ in range(10)]
            plain, passed_on, simulated = map(min, zip(*turns, strict=True))
            times = (f"{seconds * 1000:.2f} ms" for seconds in (plain, simulated))
            ratios = (f"{seconds / plain:.2f}x" for seconds in (simulated, passed_on))
            rows.append(
                (label, *times, *ratios, f"{target}x: {verdict(simulated <= target * plain)}")
            )
    print_table(("Step", "CPU", "Simcuda", "Simcuda / CPU", "Empty mode / CPU", "Target"), rows)


def cost_of_finding_races():
    rows = []
    for label, size, arguments, target in [
        ("one stream, width 256", 1, (one_stream, *WIDE), 0.05),
        ("one stream, width 16", 1, (one_stream, *TINY), 0.05),
        ("tiny FSDP2, 2 ranks", 2, (fsdp2,), 0.3),
    ]:
        off, on = harness.run(
            with_and_without_the_checker, *arguments, world_size=size, device="simcuda"
        )[0]
        added, times = on / off - 1, (f"{seconds * 1000:.2f} ms" for seconds in (off, on))
        rows.append((label, *times, f"{added:.1%}", f"{target:.0%}: {verdict(added < target)}"))
    print_table(("Step on simcuda", "Without the checker", "With it", "Added", "Target"), rows)


def long_run():
    marks = harness.run(memory_over_a_long_run, LONG_RUN, device="simcuda", timeout=1800)[0]
    rows = [
        (steps, f"{resident:.1f} MiB", blocks)
        for steps, (resident, blocks) in zip((LONG_RUN // 10, LONG_RUN), marks, strict=True)
    ]
    print_table(("FSDP2 steps", "A rank's memory", "Python's blocks"), rows)


def llama_on_rank():
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples/real_size"))
    import train

    torch.distributed.init_process_group("nccl")
    model, optimizer = train.build("8B", torch.distributed.init_device_mesh("cuda", (8,)))

    def step():
        ids = torch.randint(train.VOCABULARY, (1, train.LENGTH), device="cuda")
        model(ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    first, *warm = (best_of(1, step) for _ in range(8))
    median = statistics.median(warm)
    times = (f"{seconds:.2f} s" for seconds in (first, min(warm), median))
    header = "Llama-3-8B, shapes only", "First step", "Best", "Median", "1.2 s"
    print_table(header, [("Rank 0 of 8", *times, verdict(median <= 1.2))])
    torch.distributed.destroy_process_group()


def llama():
    flags = ["--gpu-model", "H100", "--shapes-only", "--world-size", "8", "--ranks", "0"]
    command = [sys.executable, "-m", "harness.simulate", *flags, sys.executable, __file__, "rank"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    parts = {
        "step": against_the_cpu,
        "halves": halves_against_float32,
        "races": cost_of_finding_races,
        "long": long_run,
        "llama": llama,
    }
    for name in sys.argv[1:] or parts:
        (parts | {"rank": llama_on_rank})[name]()
