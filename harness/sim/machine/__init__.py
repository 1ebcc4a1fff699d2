"""The simulated machine: devices, streams, events and threads. It knows nothing of the checks."""

from harness.sim.machine.state import CPU, Machine, Thread, machine

__all__ = ["CPU", "Machine", "Thread", "machine"]
