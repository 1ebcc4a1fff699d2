"""One more test on 4 warm ranks, beside the same in another checkout, such as the last release's.

Run it with: python benchmarks/warm_test.py OTHER_CHECKOUT [ROUNDS]
"""

import os
import statistics
import sys
from pathlib import Path

from launch import our_file
from measuring import in_turns, print_table, time_pytest, verdict


def job(checkout):
    if not Path(checkout, "harness", "__init__.py").exists():  # or the installed one would run
        raise SystemExit(f"{checkout} is not a checkout of this project.")
    environment = {**os.environ, "PYTHONPATH": str(Path(checkout).resolve())}
    return lambda: time_pytest(our_file(400, fresh=False), environment=environment)


def main(other, rounds="7"):
    jobs = {"ours": job(Path(__file__).parents[1]), "theirs": job(other)}
    ours, theirs = in_turns(jobs, int(rounds), statistics.median).values()
    pairs = {"Time": (ours.each, theirs.each), "Processor time": (ours.processor, theirs.processor)}
    rows = [
        (
            name,
            f"{new * 1000:.2f} ms",
            f"{old * 1000:.2f} ms",
            f"{new / old - 1:+.0%}",
            f"+10%: {verdict(new <= 1.1 * old)}",
        )
        for name, (new, old) in pairs.items()
    ]
    print_table(("A warm test", "This checkout", "The other", "Result", "Target"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
