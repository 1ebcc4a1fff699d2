"""The variables that put a command on the simulated machine."""

import dataclasses
import os
import shlex
import shutil
import sys
from pathlib import Path

from harness import devices
from harness._util import offers
from harness.cli import file_commands
from harness.cli.in_command import nodes, some_ranks
from harness.cli.settings import Settings
from harness.sim.kind import gpu_names

STARTUP = Path(__file__).parent.with_name("startup")
_DRIVER_LIBRARIES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1")


def for_each_copy(settings: Settings) -> list[dict[str, str]]:
    """The command runs once on each node, or else once as each rank that we start."""
    folder = Path(settings.folder)
    common = {
        "GLOO_SOCKET_IFNAME": devices.LOOPBACK,
        **os.environ,
        **_put_first("PYTHONPATH", STARTUP),
        "HARNESS_SIM_STARTUP": str(STARTUP),  # for sharding_harness.pth
        "HARNESS_OFFERED": os.pathsep.join(offers.folders(settings.packages)),
        **_put_first("LD_LIBRARY_PATH", _hide_the_driver(folder / "no-driver")),
        **_put_first("PATH", _write_commands(folder / "bin", settings)),
        **({devices.DIVERTED: settings.diverted_folder} if settings.shapes_only else {}),
        # For marked tests on cuda, which must not wait for the real GPUs, or another run's.
        "HARNESS_LEASES": str(folder / "leases"),
    }
    port = nodes.free_port() if settings.nodes > 1 or settings.ranks else None

    def on(node: int) -> dict[str, str]:
        own = dataclasses.replace(settings, node=node)
        return {
            **common,
            **own.as_variables(),
            "HARNESS_GPUS": ",".join(gpu_names(own.slots)),
            **({} if port is None else nodes.variables(own, port)),
        }

    if settings.ranks:
        return [on(r // settings.gpus) | some_ranks.variables(settings, r) for r in settings.ranks]
    return [*map(on, range(settings.nodes))]


def _put_first(variable: str, folder: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def _write_commands(folder: Path, settings: Settings) -> Path:
    commands = {"nvidia-smi": ["harness.cli.monitors.nvidia_smi"]}
    for name in file_commands.NAMES if settings.shapes_only else ():
        if (real := shutil.which(name)) is not None:
            commands[name] = [file_commands.__name__, os.path.abspath(real)]
    folder.mkdir()
    for name, words in commands.items():
        line = shlex.join([sys.executable, "-m", *words])
        (folder / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (folder / name).chmod(0o700)
    return folder


def _hide_the_driver(folder: Path) -> Path:
    """Put empty files in place of NVIDIA's libraries, to hide the real GPUs.

    CUDA_VISIBLE_DEVICES is the program's own, so it cannot be what hides the real GPUs. The dynamic
    loader gives up at the first file of the right name that is no library. To every program, in
    Python or not, the machine then has no NVIDIA driver.
    """
    folder.mkdir()
    for name in _DRIVER_LIBRARIES:
        (folder / name).touch()
    return folder
