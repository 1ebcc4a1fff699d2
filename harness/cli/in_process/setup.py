"""Setting a process up, right after it has imported torch."""

import functools
import sys

import torch

from harness import devices
from harness._util.imports import once_imported
from harness.cli.in_process import measures, seeding
from harness.cli.in_process.exits import Exit
from harness.cli.in_process.process import Process
from harness.cli.settings import Settings
from harness.rank import dynamo
from harness.sim import install as simulator
from harness.sim.kind import visible_slots
from harness.sim.machine import machine
from harness.sim.nccl import absent
from harness.sim.torch_api import identity

# A rank of our own driver gets the GPUs too, but it has its own checks, and its driver reports.
_OUR_RANKS = ("harness.rank.server", "harness.rank.main")


def install(variable: str) -> None:
    settings = Settings.inherited(variable)
    simulator.install(settings.gpus)
    machine.driver.place(settings.slots, settings.nodes)
    simulator.choose_gpus(settings.gpu, settings.shared_gpus())
    machine.runs_inductor = settings.inductor
    if settings.shapes_only:
        simulator.leave_out_values(settings.routing)
    exits = Exit()
    identity.start_at_first_use(
        functools.partial(visible_slots, settings.slots),
        functools.partial(seeding.first_seed, settings),
    )
    torch.default_generator.manual_seed(seeding.first_seed(settings, "cpu"))
    if not any(name in sys.modules for name in _OUR_RANKS):
        kind = devices.named("simcuda")
        devices.make_current(kind)
        Process(settings, exits).install_checks(kind)
        if settings.world_size is not None:
            absent.install(settings.world_size, settings.ranks, settings.folder)
        once_imported("torch._dynamo", lambda _: dynamo.skip_our_frames())
    measures.install(settings, exits)
