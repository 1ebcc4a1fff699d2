"""One marked test by its node id, as a whole command, beside one plain test that imports torch.

Run it with: python benchmarks/start_up.py
"""

from measuring import print_table, time_pytest, verdict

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


def seconds(name, device, *arguments):
    return time_pytest(SOURCE.format(device=device), f"test_bench.py::{name}", *arguments)[0]


def main():
    alone = seconds("test_plain", "cpu", *WITHOUT_US)
    parallel = seconds("test_plain", "cpu", "-n4", *WITHOUT_US)
    results = [
        ("On cpu", seconds("test_marked", "cpu"), alone, 1.5),
        ("On simcuda", seconds("test_marked", "simcuda"), alone, 1.8),
        ("On cpu, under -n 4", seconds("test_marked", "cpu", "-n4"), parallel, 1.3),
        ("The plain test, with the plugin", seconds("test_plain", "cpu"), alone, 1.1),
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
    main()
