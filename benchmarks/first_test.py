"""One marked test by its node id, as a whole command, beside one plain test that imports torch.

Run it with: python benchmarks/first_test.py [ROUNDS]
"""

import sys

from measuring import in_turns, print_table, time_pytest, verdict

SOURCE = """
import pytest, torch, torch.distributed as dist

def test_plain():
    assert torch.ones(4).sum() == 4

@pytest.mark.ranks(4, device="{device}")
def test_marked(world):
    x = torch.ones(4, device=world.device)
    dist.all_reduce(x)
    assert x[0] == 4
"""
WITHOUT_US = ("-p", "no:harness", "-W", "ignore::pytest.PytestUnknownMarkWarning")
COMMANDS = {
    "plain": ("test_plain", "cpu", *WITHOUT_US),
    "plain -n4": ("test_plain", "cpu", "-n4", *WITHOUT_US),
    "unmarked": ("test_plain", "cpu"),
    "cpu": ("test_marked", "cpu"),
    "cpu -n4": ("test_marked", "cpu", "-n4"),
    "simcuda": ("test_marked", "simcuda"),
}


def job(name, device, *arguments):
    return lambda: time_pytest(SOURCE.format(device=device), f"test_bench.py::{name}", *arguments)


def main(rounds=5):
    timings = in_turns({name: job(*each) for name, each in COMMANDS.items()}, rounds)
    best = {name: timing.whole for name, timing in timings.items()}
    results = [
        ("On cpu", best["cpu"], best["plain"], 1.5),
        ("On simcuda", best["simcuda"], best["plain"], 1.8),
        ("On cpu, under -n 4", best["cpu -n4"], best["plain -n4"], 1.3),
        ("The plain test, with the plugin", best["unmarked"], best["plain"], 1.1),
    ]
    rows = [
        (
            work,
            f"{ours:.2f} s",
            f"{plain:.2f} s",
            f"{ours / plain:.2f}x",
            f"{target}x: {verdict(ours / plain <= target)}",
        )
        for work, ours, plain, target in results
    ]
    print_table(("One test", "Harness", "Plain test", "Result", "Target"), rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
