"""The first seeds of torch's generators, which differ between processes as they do on GPUs.

torch draws them at random. Here they follow from the run's seed, so that a run can be replayed.
"""

import itertools
import multiprocessing
import os

from harness import seeds
from harness.cli.settings import Settings


def first_seed(settings: Settings, device: object) -> int:
    """A seed that no other process of this run gets, and that this one gets again in a replay.

    A process is known by what its launcher calls it. Those that look alike are numbered in turn.
    """
    names = [*map(os.environ.get, ("RANK", "LOCAL_RANK", "PYTEST_XDIST_WORKER"))]
    names += [str(settings.node)] * (settings.nodes > 1)
    identity = seeds.derive(*names, multiprocessing.current_process().name, device)
    for turn in itertools.count():
        try:
            os.mkdir(os.path.join(settings.seeds_folder, f"{identity}-{turn}"))
        except FileExistsError:
            continue
        except FileNotFoundError:  # this process has outlived the command
            pass
        break
    return seeds.derive(settings.seed, identity, turn)
