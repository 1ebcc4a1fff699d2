"""A training step of one transformer layer, on a CPU rank, a sim rank and a simcuda rank.

Run it with: python benchmarks/sim_step.py
"""

import time

import torch
from measuring import print_table, verdict
from torch import nn

import harness

CASES = [(256, 8, 64, 1.5), (16, 2, 5, 8)]  # width, batch, tokens, target


def best_step(world, width, batch, tokens):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    layer.to(world.device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    inputs = torch.randn(batch, tokens, width, device=world.device)
    times = []
    for _ in range(20):
        started = time.perf_counter()
        optimizer.zero_grad()
        layer(inputs).square().mean().backward()
        optimizer.step()
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    rows = []
    for *sizes, target in CASES:
        best = dict.fromkeys(("cpu", "sim", "simcuda"), float("inf"))
        for device in list(best) * 4:
            (seconds,) = harness.run(best_step, *sizes, world_size=1, device=device)
            best[device] = min(best[device], seconds)
        ratio = best["sim"] / best["cpu"]
        times = (f"{seconds * 1000:.2f} ms" for seconds in best.values())
        label = "width {}, {} x {} tokens".format(*sizes)
        against_cpu = f"{ratio:.2f}x", f"{target}x: {verdict(ratio <= target)}"
        rows.append((label, *times, *against_cpu, f"{best['simcuda'] / best['sim']:.2f}x"))
    print_table(("Step", "CPU", "Sim", "Simcuda", "Sim / CPU", "Target", "Simcuda / sim"), rows)


if __name__ == "__main__":
    main()
