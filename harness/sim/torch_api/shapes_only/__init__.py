"""What ``shapes_only`` changes in torch's Python. Only a process of that mode gets it."""

from harness._compat import dtensor
from harness.sim.memory import values
from harness.sim.torch_api.shapes_only import host, saving
from harness.stand_ins import state


def install(routing: str) -> None:
    state.is_on, values.options.is_routing_balanced = True, routing == "balanced"
    host.install()
    saving.install()
    dtensor.spare_repeated_scans()
